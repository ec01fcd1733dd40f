"""The check after a restore, for weights. One that was streamed into needs no second look while it is that memory."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from safeckpt.core.internals import offloading
from safeckpt.restore.postcheck import Findings, Handover


class WeightsCheck:
    def __init__(
        self,
        model: nn.Module | None,
        expected: Mapping[str, Any],
        live: Mapping[str, Tensor],
        capture: Callable[[], Mapping[str, Any]],
        path: str,
    ) -> None:
        """The arguments are those of `Weights`."""
        self._model, self._expected, self._live, self._capture, self._path = model, expected, live, capture, path

    def expect(
        self, receivers: dict[str, Tensor], handed: dict[str, Any], were_live: Collection[int], *, is_left_alone: bool
    ) -> None:
        """Before anything is written. `handed` is what the model's own code is to load.

        `is_left_alone` says that only our own code will run, so that the model need not be asked again.
        """
        self._receivers = {} if self._model is None else receivers  # bare tensors are the target themselves
        # A state-dict hook may give something else than the parameter, which then may not follow it.
        indirect = {name: each for name, each in self._receivers.items() if not _is_at(self._expected[name], each)}
        self._compared = handed | {name: each for name, each in indirect.items() if not self._has_moved(name)}
        if is_left_alone:
            self._receivers = indirect
        # What a meta tensor has been given for memory is its old value.
        old = {name: (self._live if self._has_moved(name) else self._expected).get(name) for name in self._compared}
        keepers = [name.rpartition(".")[0] for name in handed if name not in self._live]
        modules = dict(self._model.named_modules(remove_duplicate=False)) if self._model is not None and keepers else {}
        self._handover = Handover(list(map(modules.get, keepers)), self._capture, self._path, old)
        self._handover.expect(self._compared, were_live=were_live)

    def _has_moved(self, name: str) -> bool:
        """Whether we have given it other memory since it was `expected`."""
        was_meta = isinstance(self._expected.get(name), Tensor) and self._expected[name].is_meta
        return name in self._live and (was_meta or offloading.is_stored(self._live[name]))

    def excuse(self, names: Iterable[str]) -> None:
        self._handover.excuse(names)

    def __call__(self, findings: Findings) -> None:
        now = self._capture() if self._receivers or self._compared else {}
        moved = {name: each for name, each in self._receivers.items() if not _is_at(now.get(name), each)}
        elsewhere = Handover(None, self._capture, self._path)
        elsewhere.expect(moved := {name: each for name, each in moved.items() if name not in self._compared})
        for handover, names in ((self._handover, self._compared), (elsewhere, moved)):
            handover.compare({name: now.get(name) for name in names}, findings)


def _is_at(found: object, receiver: Tensor) -> bool:
    """A quick look. Stand-ins for sharded tensors are compared shard by shard."""
    return found is receiver or (type(found) is type(receiver) is Tensor and found.data_ptr() == receiver.data_ptr())
