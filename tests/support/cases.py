"""Cases that run on real ranks. pytest lists each one, and all of a script's share one launch.

A script in tests/ranks marks its cases with `@case`. They run in order, and a later launch may read what an earlier one
has left in `folder`. To run some by hand: python -m tests.support.launch RANKS SCRIPT FOLDER [CASE ...]
"""

import importlib.util
import inspect
import logging
import os
import subprocess
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest
import torch.distributed as dist

from tests.support.depth import THOROUGH
from tests.support.processes import environment

rank, count = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
folder = Path(sys.argv[1]) if "RANK" in os.environ else None
logged = []
"""What safeckpt has logged on this rank."""

_declared = defaultdict(list)


class Case(NamedTuple):
    name: str
    function: object
    arguments: tuple
    ranks: tuple
    skip: str


def deepspeed_is_missing():
    return "" if importlib.util.find_spec("deepspeed") else "needs DeepSpeed"


def case(*usual, thorough=(), ranks=2, deepspeed=False, skip=""):
    """One case for each argument, or tuple of them. One that starts with "zero" needs DeepSpeed."""

    def declare(function):
        for given in [*usual, *thorough] or [()]:
            arguments = given if isinstance(given, tuple) else (given,)
            name = " ".join([function.__name__, *map(str, arguments)]).replace(" ", "-")
            needs_deepspeed = deepspeed or any(str(each).startswith("zero") for each in arguments)
            reason = skip or deepspeed_is_missing() * needs_deepspeed
            reason = reason or "left to make test-all" * (given in thorough and not THOROUGH)
            counts = ranks if isinstance(ranks, tuple) else (ranks,)
            _declared[function.__module__].append(Case(name, function, arguments, counts, reason))
        return function

    return declare


def _cases(module, ranks):
    return [each for each in _declared[module] if ranks in each.ranks]


def run_cases():
    """On each rank. A case whose first parameter is `root` gets a folder of its own."""
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch|deepspeed")
    logging.getLogger("safeckpt").addFilter(lambda record: logged.append(record.getMessage()))
    dist.init_process_group("gloo")
    for each in _cases("__main__", count):
        if each.name in sys.argv[2:] if sys.argv[2:] else not each.skip:
            roots = [folder / each.name] * ("root" in inspect.signature(each.function).parameters)
            for root in roots:
                root.mkdir(exist_ok=True)
            each.function(*roots, *each.arguments)
            if dist.is_initialized():
                dist.barrier()
            (folder / f"{each.name}.passed-{rank}-of-{count}").touch()
    if dist.is_initialized():
        dist.destroy_process_group()


def each_case_of(script, ranks=2):
    """Parametrizes a test by `name`."""
    marked = [
        pytest.param(each.name, marks=[pytest.mark.skip(reason=each.skip)] * bool(each.skip))
        for each in _cases(script.__name__, ranks)
    ]
    assert marked
    return pytest.mark.parametrize("name", marked)


class Launch:
    """Runs the script's cases on gloo ranks, which talk over loopback only."""

    def __init__(self, script, folder, ranks=2, *, torchrun=False, **variables):
        self.folder, self._ranks = folder, ranks
        self._names = [each.name for each in _cases(script.__name__, ranks) if not each.skip]
        loopback = "--nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 --nproc-per-node"
        launcher = ["torch.distributed.run", *loopback.split()] if torchrun else ["tests.support.launch"]
        command = [sys.executable, "-m", *launcher, str(ranks), script.__file__, str(folder)]
        self._done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=550)

    def _has_passed(self, name):
        return all((self.folder / f"{name}.passed-{n}-of-{self._ranks}").exists() for n in range(self._ranks))

    def check(self, name):
        """After a failure the ranks are out of step, so the launch ends there."""
        failed = next((each for each in self._names if not self._has_passed(each)), None)
        if name == failed or (failed is None and name == self._names[-1] and self._done.returncode):
            pytest.fail(self._done.stdout[-6000:] + self._done.stderr[-6000:], pytrace=False)
        assert self._has_passed(name), f"not run, since {failed} has failed"
