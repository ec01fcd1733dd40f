"""The contenders, each used as its documentation advises. Only safeckpt checks what it reads."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch as stock
import torch
import torch.distributed.checkpoint as dcp
from fastsafetensors import fastsafe_open
from runai_model_streamer import SafetensorsStreamer
from tensorizer import TensorDeserializer, TensorSerializer

import safeckpt
from benchmarks.measure import files_of
from benchmarks.workloads import Workload, tensors_in

warnings.filterwarnings("ignore", "torch.distributed is disabled")
THREADS = 4
# Its own advice for a model that does not fit in memory twice. The smaller workloads stay below it.
os.environ.setdefault("RUNAI_STREAMER_MEMORY_LIMIT", str(2 << 30))


def synced(path: Path) -> None:
    for file in files_of(path):
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())


def _save_file(work: Workload, path: Path) -> None:
    tensors = work.tensors if work.is_contiguous else {name: each.contiguous() for name, each in work.tensors.items()}
    stock.save_file(tensors, path)


def _tensorize(work: Workload, path: Path) -> None:
    serializer = TensorSerializer(path)
    serializer.write_state_dict(work.tensors)
    serializer.close()


@dataclass(frozen=True)
class Writer:
    file: str
    write: Callable[[Workload, Path], object]
    then_sync: bool = False

    def __call__(self, work: Workload, folder: Path) -> None:
        self.write(work, folder / self.file)
        if self.then_sync:
            synced(folder / self.file)


OURS, NOT_DURABLE, UNSYNCED = "safeckpt", "safeckpt, durable=False", "save_file, no fsync"
WRITERS = {
    OURS: Writer("ours", lambda work, path: safeckpt.save(work.live, path)),
    NOT_DURABLE: Writer("ours", lambda work, path: safeckpt.save(work.live, path, durable=False)),
    UNSYNCED: Writer("plain", _save_file),
    "save_file": Writer("plain", _save_file, then_sync=True),
    "torch.save": Writer("pickled", lambda work, path: torch.save(work.state, path), then_sync=True),
    "torch.distributed.checkpoint": Writer(
        "dcp",
        lambda work, path: dcp.save(work.tensors, storage_writer=dcp.FileSystemWriter(path, thread_count=THREADS)),
    ),
    "tensorizer": Writer("tensorized", _tensorize, then_sync=True),
}

Tensors = Iterable[tuple[str, torch.Tensor]]


def _streamed(path: Path, *, owned: bool) -> Iterator[tuple[str, torch.Tensor]]:
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(os.fspath(path), owned=owned)
        yield from streamer.get_tensors()


def _fast(path: Path, device: str) -> dict[str, torch.Tensor]:
    with fastsafe_open(os.fspath(path), device=device, nogds=device == "cpu") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _detensorized(path: Path, device: str) -> dict[str, torch.Tensor]:
    with TensorDeserializer(path, device=device, num_readers=THREADS) as file:
        return dict(file.items())


def _copied(tensors: Tensors, device: str) -> dict[str, torch.Tensor]:
    """A mapped file has not been read yet, and its tensors last only as long as it stays unchanged."""
    return {name: tensor.to(device, copy=tensor.is_cpu) for name, tensor in tensors}


def _summed(tensors: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    for tensor in tensors.values():
        tensor.sum()
    return tensors


def _fill(work: Workload, tensors: Tensors) -> None:
    """What `load_state_dict` does, without its checks."""
    for name, tensor in tensors:
        work.tensors[name].copy_(tensor)


def _mapped(path: Path) -> dict[str, torch.Tensor]:
    return tensors_in(torch.load(path, "cpu", mmap=True))


@dataclass(frozen=True)
class Reader:
    file: str
    read: Callable[[Workload, Path], object]
    """It fills the workload's tensors and returns None, or returns new ones."""
    holds_a_copy: bool = True
    is_mapped: bool = False
    """Whether its tensors stay in the page cache."""


INTO_A_MODEL = {
    OURS: Reader("ours", lambda work, path: safeckpt.load_into(work.live, path) and None, holds_a_copy=False),
    "torch.load": Reader("pickled", lambda work, path: _fill(work, tensors_in(torch.load(path, "cpu")).items())),
    "torch.load, mmap": Reader("pickled", lambda work, path: _fill(work, _mapped(path).items()), holds_a_copy=False),
    "load_file": Reader("plain", lambda work, path: _fill(work, stock.load_file(path).items()), holds_a_copy=False),
    "torch.distributed.checkpoint": Reader(
        "dcp", lambda work, path: dcp.load(work.tensors, checkpoint_id=path), holds_a_copy=False
    ),
    "Run:ai model streamer": Reader(
        "plain", lambda work, path: _fill(work, _streamed(path, owned=False)), holds_a_copy=False
    ),
    "fastsafetensors": Reader("plain", lambda work, path: _fill(work, _fast(path, work.device).items())),
    # Its load_into_module puts new tensors in the place of the model's, so it has nothing to copy.
    "tensorizer": Reader("tensorized", lambda work, path: _detensorized(path, work.device)),
}
INTO_NEW_TENSORS = {
    OURS: Reader("ours", lambda work, path: safeckpt.load(path, work.device)),
    "torch.load": Reader("pickled", lambda work, path: torch.load(path, work.device)),
    "torch.load, mmap": Reader("pickled", lambda work, path: _copied(_mapped(path).items(), work.device)),
    "load_file": Reader("plain", lambda work, path: _copied(stock.load_file(path, work.device).items(), work.device)),
    "load_file, pread": Reader("plain", lambda work, path: stock.load_file(path, work.device, backend="pread")),
    "Run:ai model streamer": Reader(
        "plain", lambda work, path: {name: each.to(work.device) for name, each in _streamed(path, owned=True)}
    ),
    "fastsafetensors": Reader("plain", lambda work, path: _fast(path, work.device)),
    "tensorizer": INTO_A_MODEL["tensorizer"],
    "load_file, summed where it is mapped": Reader(
        "plain", lambda _, path: _summed(stock.load_file(path)), holds_a_copy=False, is_mapped=True
    ),
}
