"""Writing a flattened state to a file."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from safeckpt.core.flat import Flat
from safeckpt.core.tensors import transfer
from safeckpt.format.header import Draft
from safeckpt.storage.common.interface import Sink
from safeckpt.storage.locations import PathOrFile, open_sink, retrying_paths
from safeckpt.tensorio.blocks import BUFFER
from safeckpt.tensorio.write.writer import write_file

Observer: TypeAlias = Callable[[int, memoryview], None]
"""Sees an entry's index and some of its bytes, in whole elements, on their way to the file."""


def draft_of(flat: Flat, metadata: Mapping[str, str], marks: Mapping[str, str] | None = None) -> Draft:
    tree = flat.stored_tree()
    return Draft(flat.entries, metadata, {"tree": tree, **(marks or {})})


def store_file(flat: Flat, f: PathOrFile, metadata: Mapping[str, str], *, durable: bool) -> None:
    draft = draft_of(flat, metadata)

    def attempt() -> None:
        with open_sink(f, draft.file_size, durable=durable) as sink:
            write_values(sink, draft, flat.values)

    retrying_paths(attempt, f)


def write_values(sink: Sink, draft: Draft, values: Sequence[Any], observe: Observer | None = None) -> None:
    def fill(index: int, start: int, out: memoryview) -> None:
        transfer.gather(values[index], start, out)
        if observe is not None:
            observe(index, out)

    devices = (value.device for value in values if isinstance(value, Tensor) and not value.is_cpu)
    with transfer.staging(devices, BUFFER) as allocate:
        write_file(sink, draft, fill, allocate)
