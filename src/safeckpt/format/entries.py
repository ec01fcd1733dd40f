"""The table of tensors in a file, and the records of what a safetensors header cannot say about them."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any

from safeckpt.format import dtypes
from safeckpt.format.checksums import CHUNK
from safeckpt.format.dtypes import DTYPES
from safeckpt.format.limits import MAX_SIZE
from safeckpt.format.strides import checked_sizes, is_dense, row_major

# The "device" of bytes that are not a tensor to the user, such as a NumPy array's.
HOST = "host"

_DEVICE = re.compile(r"[A-Za-z_]+(:\d{1,3})?")
_ONLY_INT = {int}


@dataclass(slots=True, init=False)
class Entry:
    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """How it lay in memory, where that was dense but not row-major."""
    device: str
    start: int
    """Its offset within the data."""
    nbytes: int = field(init=False)
    first_chunk: int = field(init=False)

    def __init__(
        self,
        name: str,
        dtype: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None = None,
        device: str = "cpu",
        start: int = 0,
    ) -> None:
        self.name, self.dtype, self.shape = name, dtype, shape
        self.strides, self.device, self.start = strides, device, start
        self.nbytes, self.first_chunk = math.prod(shape) * DTYPES[dtype].itemsize, 0


def checked_device(text: object) -> str:
    if type(text) is not str or text == HOST or not _DEVICE.fullmatch(text):
        raise ValueError("a device is malformed")
    return text


def place(entries: Sequence[Entry]) -> None:
    """Give each entry its offset. Falling element size keeps every tensor aligned without padding."""
    offset = 0
    for entry in sorted(entries, key=lambda entry: -DTYPES[entry.dtype].itemsize):
        entry.start = offset
        offset += entry.nbytes


def number_chunks(entries: Sequence[Entry]) -> int:
    """Give each entry the position of its first checksum, and return how many there are."""
    count = 0
    for entry in entries:
        entry.first_chunk = count
        count -= entry.nbytes // -CHUNK
    return count


def records_of(entries: Sequence[Entry]) -> dict[str, list[Any]]:
    devices, first = [], 0
    for device, run in groupby(entry.device for entry in entries):
        count = sum(1 for _ in run)
        if device != "cpu":
            devices.append([first, first + count, device])
        first += count
    return {
        "devices": devices,
        "dtypes": [
            [index, entry.dtype]
            for index, entry in enumerate(entries)
            if not DTYPES[entry.dtype].native or (entry.dtype == "float4_e2m1fn_x2" and not entry.shape)
        ],
        "strides": [[index, entry.strides] for index, entry in enumerate(entries) if entry.strides],
    }


def parse_entries(table: dict[str, Any], records: dict[str, Any]) -> list[Entry]:
    """The entries of a header. Raises ValueError, TypeError or LookupError where it is malformed."""
    recorded = dict(records.get("dtypes", ()))
    entries = _parse_table(table, recorded)
    for index, values in records.get("strides", ()):
        entry = entries[index]
        entry.strides = checked_sizes(values)
        if not entry.nbytes or not is_dense(entry.shape, entry.strides):
            raise ValueError(f"the strides of tensor {entry.name!r} do not fit its shape")
    covered = 0
    for first, stop, device in records.get("devices", ()):
        if not covered <= first < stop <= len(entries) or not _DEVICE.fullmatch(device):
            raise ValueError("a device record is malformed")
        covered = stop
        for entry in entries[first:stop]:
            entry.device = device
    return entries


def row_packer() -> Callable[[dict[str, Any]], Any]:
    """For the JSON parser: a row becomes a small tuple at once. As dicts, many rows would outgrow every cache."""
    layouts: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def packed(fields: dict[str, Any]) -> Any:
        try:
            shape, (start, stop) = fields["shape"], fields["data_offsets"]
            # Or 1.0 and true would pass for 1.
            if type(shape) is list and {type(start), type(stop), *map(type, shape)} == _ONLY_INT:
                return layouts.setdefault(layout := (fields["dtype"], *shape), layout), start, stop
        except (KeyError, TypeError, ValueError):  # it is no row, or `_parse_entry` will say what is wrong with it
            pass
        return fields

    return packed


def _parse_table(table: dict[str, Any], recorded: dict[int, str]) -> list[Entry]:
    """Neighbours mostly repeat a few dtypes and shapes, each of which is checked once."""
    entries: list[Entry] = []
    checked: dict[tuple[Any, ...], Entry] = {}
    for index, (name, row) in enumerate(table.items()):
        if type(row) is not tuple:
            entries.append(_parse_entry(name, row, recorded.get(index)))
            continue
        layout, start, stop = row
        like = None if index in recorded else checked.get(layout)
        if like is not None and start >= 0 and stop - start == like.nbytes:
            entries.append(Entry(name, like.dtype, like.shape, None, "cpu", start))
            continue
        fields = {"dtype": layout[0], "shape": list(layout[1:]), "data_offsets": [start, stop]}
        entries.append(_parse_entry(name, fields, recorded.get(index)))
        if index not in recorded:
            checked[layout] = entries[-1]
    return entries


def _parse_entry(name: str, fields: Any, recorded: str | None) -> Entry:
    try:
        code, (start, stop) = fields["dtype"], checked_sizes(fields["data_offsets"])
        if code not in dtypes.NATIVE_BY_CODE:
            raise ValueError(f"torch has no dtype {code!r}")
        entry = Entry(name, *dtypes.from_header(code, checked_sizes(fields["shape"]), recorded), start=start)
        if stop - start != entry.nbytes:
            raise ValueError(f"its shape needs {entry.nbytes} bytes, but its offsets span {stop - start}")
        if not entry.nbytes and row_major((1, *entry.shape))[0] > MAX_SIZE:
            raise ValueError("its shape overflows")
    except (KeyError, TypeError) as error:
        raise ValueError(f"tensor {name!r} lacks a dtype, a shape or offsets") from error
    except ValueError as error:
        raise ValueError(f"tensor {name!r}: {error}") from error
    return entry


def data_size(entries: Sequence[Entry]) -> int:
    """The length of the data, which the entries must cover with no gap and no overlap."""
    offset = 0
    for entry in sorted(entries, key=attrgetter("start", "nbytes")):
        if entry.start != offset:
            raise ValueError(f"tensor {entry.name!r} overlaps another, or follows a gap")
        offset += entry.nbytes
    return offset
