"""What can be wrong with a checkpoint's weights while every byte is as it was written. No torch."""

from collections.abc import Iterator

from safeckpt.errors import Problem, some_of
from safeckpt.format.entries import HOST, Entry
from safeckpt.format.keys import WEIGHT, WRAPPER_NAMES
from safeckpt.tensorio.read.checkpoint import Checkpoint, OnDamage
from safeckpt.tensorio.read.reader import Receiver


class _NanWatch(Receiver):
    def __init__(self, entry: Entry) -> None:
        self.span = range(entry.nbytes)
        self._dtype = entry.dtype
        self.found = False

    def __call__(self, start: int, data: memoryview) -> None:
        from safeckpt.format.finite import has_nan  # which imports NumPy

        self.found = self.found or has_nan(data, self._dtype)


def nan_problems(checkpoint: Checkpoint, on_damage: OnDamage, entry: str = "") -> Iterator[Problem]:
    """This reads and checks every byte, and looks for NaN under `entry` if the checkpoint has that.

    Infinity does not count, since masks and observers hold it on purpose.
    """
    entries, structure = checkpoint.entries, checkpoint.structure
    weights = structure.entries_under([structure.by_label(checkpoint.root).get(entry, checkpoint.root)])
    watches = {n: _NanWatch(entries[n]) for n in sorted(weights) if entries[n].device != HOST and entries[n].nbytes}
    checkpoint.read({n: watches.get(n) for n in range(len(entries))}, on_damage=on_damage)
    if found := [entries[n].name for n, watch in watches.items() if watch.found]:
        yield Problem("nan-weights", checkpoint.name, f"it has NaN weights, such as {some_of(found, 3)}.")


def placeholders(weights: Checkpoint) -> list[str]:
    return [entry.name for entry in weights.entries if entry.shape == (0,) and WEIGHT.search(entry.name)]


def wrapper_prefixes(keys: list[str]) -> list[str]:
    """`module` counts only if it leads every key."""
    paths = [key.split(".")[:-1] for key in keys]
    found = {part for path in paths for part in path} & WRAPPER_NAMES
    if paths and all([part for part in path if part not in WRAPPER_NAMES][:1] == ["module"] for path in paths):
        found.add("module")
    return [f"{name}." for name in sorted(found)]


def no_optimizer(path: str) -> Problem:
    return Problem(
        "no-optimizer", path, "it has no optimizer state, so training cannot resume exactly.", is_warning=True
    )


def warnings_of_state(checkpoint: Checkpoint, path: str) -> Iterator[Problem]:
    structure = checkpoint.structure
    if not structure.holds_optimizer_state(checkpoint.root):
        yield no_optimizer(path)
    if prefixes := wrapper_prefixes(list(structure.by_label(structure.by_label(checkpoint.root).get("model")))):
        yield Problem("wrapper-prefix", path, f"its keys have the wrapper prefix {some_of(prefixes)}.", is_warning=True)
