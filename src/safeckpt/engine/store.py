"""Writing a flattened state to a file."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from safeckpt.core import transfer
from safeckpt.core.flat import Flat
from safeckpt.engine.blocks import BUFFER
from safeckpt.engine.writer import write_file
from safeckpt.format.header import Draft
from safeckpt.storage.base import Sink
from safeckpt.storage.places import Place, open_sink


def store_file(flat: Flat, f: Place, metadata: Mapping[str, str], *, durable: bool) -> None:
    tree = flat.stored_tree()
    draft = Draft(flat.entries, metadata, {"tree": tree})
    with open_sink(f, draft.file_size, durable=durable) as sink:
        write_values(sink, draft, flat.values)


def write_values(sink: Sink, draft: Draft, values: Sequence[Any]) -> None:
    devices = (value.device for value in values if isinstance(value, Tensor) and not value.is_cpu)
    with transfer.staging(devices, BUFFER) as allocate:
        write_file(sink, draft, lambda index, start, out: transfer.gather(values[index], start, out), allocate)
