"""Saves and loads of one process, beside every peer."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch

from benchmarks import disk, workloads
from benchmarks.measure import available_memory, evict, interleaved, remove, report_ratio, touch_memory, warm
from benchmarks.peers import INTO_A_MODEL, INTO_NEW_TENSORS, NOT_DURABLE, OURS, UNSYNCED, WRITERS, Reader
from benchmarks.workloads import Workload, tensors_in

DISK = "the raw disk"
SAVE_TARGETS = (0.7, 0.5, 1.25)
SAFETENSORS = (OURS, UNSYNCED, "save_file", "load_file, pread", "load_file, summed where it is mapped")


class Contest:
    def __init__(self, work: Workload, folder: Path, rounds: int, only: tuple[str, ...] = ()) -> None:
        self._work, self._folder, self._rounds, self._only = work, folder, rounds, only
        # Where one round takes minutes, a first use costs nothing beside it.
        self._is_quick = rounds > 1 and work.nbytes < 5e9 and len(work.tensors) < 100_000

    def _takes_part(self, name: str) -> bool:
        return not self._only or name in self._only

    def _timed(self, what: str, contenders: Mapping[str, Callable], prepare: Callable[[str], None]) -> dict:
        print(title := f"{self._work.name}: {what}")

        def get_ready(name: str) -> None:
            prepare(name)
            touch_memory(2.2 * self._work.nbytes)

        return interleaved(contenders, get_ready, self._rounds, title=title, warm_up=self._is_quick)

    def save(self, targets: tuple[float | None, ...] = (None, None, None)) -> dict[str, float]:
        """The targets are against save_file with no fsync, the fastest peer with it, and the disk."""
        work, folder = self._work, self._folder
        contenders = {name: partial(each, work, folder) for name, each in WRITERS.items() if self._takes_part(name)}
        peers = [name for name in contenders if name not in (OURS, NOT_DURABLE, UNSYNCED)]
        if self._takes_part(DISK):
            contenders[DISK] = partial(disk.write, folder / "raw", work.nbytes)

        def prepare(_: str) -> None:
            for path in folder.iterdir():
                remove(path)
            evict(folder)

        medians = self._timed("save", contenders, prepare)
        prepare("")
        for names, target in zip(([UNSYNCED], peers, [DISK]), targets, strict=True):
            if names and names[0] in medians:
                report_ratio(medians, OURS, names, target)
        if NOT_DURABLE in medians:
            report_ratio(medians, NOT_DURABLE, [UNSYNCED], None)
        return medians

    def _fitting(self, readers: Mapping[str, Reader], *, cached: bool) -> dict[str, Reader]:
        copies = available_memory() // (self._work.nbytes * 1.1)
        chosen = {name: each for name, each in readers.items() if self._takes_part(name)}
        if left_out := [name for name, each in chosen.items() if each.holds_a_copy + cached > copies]:
            print(f"Too little memory for a {'warm' if cached else 'cold'} load by {', '.join(left_out)}")
        return {name: each for name, each in chosen.items() if name not in left_out}

    def _read(self, reader: Reader) -> object:
        return reader.read(self._work, self._folder / reader.file)

    def _check(self, name: str, reader: Reader) -> None:
        """That a contender really delivers. The last tensor stands for all, since there may be no room for more."""
        key, tensor = next(reversed(self._work.tensors.items()))
        expected = tensor.clone()
        tensor.add_(1)
        result = self._read(reader)
        found = tensor if result is None else tensors_in(result)[key]
        assert torch.equal(found.detach().cpu(), expected.cpu()), f"{name} has not loaded {key}"
        tensor.copy_(expected)

    def load(self, *, into: bool, cached: bool, target: float | None = None) -> dict[str, float]:
        readers = self._fitting(INTO_A_MODEL if into else INTO_NEW_TENSORS, cached=cached)
        if OURS not in readers:
            return {}
        for writer in reversed(WRITERS.values()):
            if writer.file in (each.file for each in readers.values()) and not (self._folder / writer.file).exists():
                writer(self._work, self._folder)
        for name, reader in readers.items() if not cached and self._is_quick else ():
            self._check(name, reader)
        contenders = {name: partial(self._read, each) for name, each in readers.items()}
        if not cached and self._takes_part(DISK):
            contenders[DISK] = partial(disk.read, self._folder / readers[OURS].file)

        def prepare(name: str) -> None:
            (warm if cached else evict)(self._folder / readers.get(name, readers[OURS]).file)

        what = f"load into {'a model' if into else 'new tensors'}, {'warm' if cached else 'cold'}"
        medians = self._timed(what, contenders, prepare)
        counted = (name for name, each in readers.items() if not each.is_mapped or self._only is SAFETENSORS)
        if peers := [name for name in counted if name != OURS]:
            report_ratio(medians, OURS, peers, target)
        return medians

    def loads(self, *, into: bool, targets: tuple[float | None, float | None] = (None, None)) -> None:
        for cached, target in zip((False, True), targets, strict=True):
            self.load(into=into, cached=cached, target=target)


@contextlib.contextmanager
def contest(name: str, folder: Path, rounds: int, device: str, only: tuple[str, ...] = ()) -> Iterator[Contest]:
    (own := folder / "single").mkdir()
    yield Contest(workloads.made(name, device), own, rounds, only)
    shutil.rmtree(own)


def weights(folder: Path, rounds: int, device: str) -> None:
    with contest("1.2 GB of weights", folder, rounds, device) as each:
        each.save(SAVE_TARGETS)
        each.loads(into=True, targets=(0.75, 0.85))
        each.loads(into=False)


def large(folder: Path, rounds: int, device: str) -> None:
    """The small one runs here too, since a ratio holds only within one run."""
    medians = []
    for name, only, times in (("1.2 GB of weights", (OURS,), rounds), ("12 GB of weights", (), -(-rounds // 3))):
        with contest(name, folder, times, device, only) as each:
            saved = each.save(SAVE_TARGETS)
            medians.append((saved[OURS], each.load(into=True, cached=False, target=0.75)[OURS]))
            each.load(into=True, cached=True, target=0.85)
    _report_growth("Ten times the bytes", ("save", "load into a model, cold"), medians)


def _report_growth(title: str, actions: tuple[str, ...], medians: list[tuple[float, ...]]) -> None:
    for action, small, great in zip(actions, *medians, strict=True):
        print(f"{title}: {action}")
        report_ratio({"a tenth": small, OURS: great}, OURS, ["a tenth"], target=11)


def _whole(name: str, folder: Path, rounds: int, device: str) -> None:
    with contest(name, folder, rounds, device) as each:
        each.save()
        each.loads(into=True)


training_state = partial(_whole, "AdamW state")
channels_last = partial(_whole, "channels_last network")


def small_tensors(folder: Path, rounds: int, device: str) -> None:
    medians = []
    # tensorizer's table has no room for so many. The slowest of the others would take minutes for 200,000.
    with contest(
        "20,000 tensors", folder, -(-rounds // 3), device, tuple({*WRITERS, *INTO_A_MODEL} - {"tensorizer"})
    ) as each:
        each.save()
        each.load(into=True, cached=True)
    for name, times in (("20,000 tensors", rounds), ("200,000 tensors", -(-rounds // 3))):
        with contest(name, folder, times, device, SAFETENSORS) as each:
            saved = each.save((1, None, None))
            each.load(into=False, cached=False, target=1)
            medians.append((saved[OURS], each.load(into=False, cached=True, target=1)[OURS]))
    _report_growth("Ten times the tensors", ("save", "load into new tensors, warm"), medians)


def tiny(folder: Path, rounds: int, device: str) -> None:
    with contest("1 MB", folder, 10 * rounds + 1, device, (OURS, "save_file")) as each:
        each.save((None, 1.5, None))
