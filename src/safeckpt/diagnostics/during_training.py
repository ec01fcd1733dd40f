"""Diagnosis in the midst of a framework's training, which it must never hold up or break."""

import json
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from safeckpt.core.internals import groups
from safeckpt.core.parallel.modules import is_sharded
from safeckpt.core.tensors.devices import rank_and_count
from safeckpt.diagnostics import memory, mistakes
from safeckpt.diagnostics.activations import Measurement, is_out_of_memory, measure
from safeckpt.diagnostics.findings import Finding
from safeckpt.runtime.log import logger

_BOARD = "safeckpt/findings"
_HEARD = "safeckpt/findings-heard"


class Announcer:
    """Logs each kind of finding once, on rank 0. Other ranks leave theirs in the store, so that none waits."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def before_wrapping(self, model: nn.Module) -> None:
        self._announce(lambda: [*mistakes.layout(model), *mistakes.placement(model)])

    def at_start(self, setup: memory.Setup, *, modes_count: bool) -> None:
        """`modes_count` is false for a framework that calls `train()` itself."""
        self.before_wrapping(setup.model)
        self._announce(lambda: memory.budgets(setup, None))
        if modes_count:
            self._announce(lambda: mistakes.dropout(setup.model, setup.optimizer, None))

    def at_first_batch(self, setup: memory.Setup, batch: Any) -> None:
        self._announce(lambda: memory.gathering(setup, None, batch))

    def _announce(self, find: Callable[[], Iterable[Finding]]) -> None:
        try:
            findings = list(find())
        except Exception as error:
            logger.warning("Could not check the training set-up: %r", error)
            return
        for finding in findings:
            self._tell(finding.code, str(finding))

    def _tell(self, code: str, text: str) -> None:
        if code in self._told:
            return
        self._told.add(code)
        if rank_and_count()[0] == 0:
            logger.warning("%s", text)
        else:
            store = groups.default_store()
            store.set(f"{_BOARD}/{store.add(_BOARD, 1)}", json.dumps([code, text]))

    def hear_others(self) -> None:
        """What they have left so far."""
        rank, count = rank_and_count()
        if rank == 0 and count > 1:
            store = groups.default_store()
            while store.check([key := f"{_BOARD}/{store.add(_HEARD, 0) + 1}"]):
                store.add(_HEARD, 1)
                self._tell(*json.loads(store.get(key)))


def explain(error: BaseException, setup: memory.Setup, batch: Any) -> None:
    """Add the diagnosis to an out-of-memory error's own message."""
    lines = []
    try:
        measured = None if batch is None or is_sharded(setup.model) else _measured(error, setup.model, batch)
    except Exception as failure:
        measured = None
        lines.append(f"The activations could not be measured: {str(failure).partition(chr(10))[0]}")
    try:
        findings = [*memory.gathering(setup, measured, batch), *memory.budgets(setup, measured, even_if_it_fits=True)]
        lines += map(str, [*findings, *mistakes.placement(setup.model)])
    except Exception as failure:
        lines.append(f"The diagnosis failed: {failure!r}")
    add_to(error, "safeckpt's diagnosis, for the last training batch:", *lines)


def add_to(error: BaseException, *lines: str) -> None:
    error.args = ("\n\n".join([str(error.args[0]) if error.args else "", *lines]), *error.args[1:])


def _measured(error: BaseException, model: nn.Module, batch: Any) -> Measurement:
    try:
        return measure(model, batch, training=True)
    except RuntimeError as again:
        if not is_out_of_memory(again):
            raise
    traceback.clear_frames(error.__traceback__)  # they hold the failed step's activations
    return measure(model, batch, training=True)
