"""Building and parsing a file's header."""

from __future__ import annotations

import base64
import functools
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from safeckpt.errors import RESTORE, CheckpointError, CorruptCheckpointError, UnsupportedValueError, damaged
from safeckpt.format import dtypes, json_text
from safeckpt.format.checksums import DIGEST, chunk_count, header_digest
from safeckpt.format.entries import Entry, data_size, number_chunks, parse_entries, place, records_of, row_packer
from safeckpt.format.json_text import is_unicode
from safeckpt.format.limits import MAX_HEADER_BYTES
from safeckpt.runtime import collector

if TYPE_CHECKING:
    from safeckpt.storage.common.interface import Source

VERSION = 1
METADATA = "__metadata__"
_OWN = "safeckpt."

# Every version of the format starts this way, after the length, and goes on with the header's checksum.
SIGNATURE = b'{"__metadata__":{"safeckpt.header":"'
SIGNED_BYTES = 8 + len(SIGNATURE)
_OWN_DIGEST = slice(SIGNED_BYTES, SIGNED_BYTES + 2 * DIGEST)

_DATA_ALIGNMENT = 4096
_BYTES_OF_A_ROW = 80
_REWIND = "After saving to a file object, call seek(0). After saving to its path, which replaces it, open it again."

if sys.byteorder != "little":
    raise ImportError("safeckpt needs a little-endian machine.")


@dataclass
class Header:
    entries: list[Entry]
    metadata: dict[str, str]
    """What the user passed, and `format`."""
    own: dict[str, str]
    """safeckpt's keys, without their prefix. Empty in a foreign file."""
    checksums: bytes | None
    data_start: int
    file_size: int
    digest: str | None
    """The header's checksum, which covers the data's and so stands for the whole file."""


class Draft:
    """A header that lacks only its checksums, so its size and every offset are known."""

    def __init__(self, entries: Sequence[Entry], metadata: Mapping[str, str], own: Mapping[str, str]) -> None:
        place(entries)
        self.entries = entries
        self.chunks = number_chunks(entries)
        text = bytearray(8) + SIGNATURE + bytes(2 * DIGEST)
        text += f'","{_OWN}version":"{VERSION}","{_OWN}checksums":"'.encode()
        self._checksums_at = len(text)
        text += base64.b64encode(bytes(DIGEST * self.chunks))
        rest = {_OWN + key: value for key, value in own.items()}
        rest[_OWN + "records"] = json_text.dumps(records_of(entries))
        rest |= {"format": "pt", **dict(sorted(metadata.items()))}
        text += b'",' + json_text.dumps(rest)[1:].encode()
        for entry in entries:
            text += _describe(entry)
            if len(text) > MAX_HEADER_BYTES:
                break
        text += b"}" + b" " * (-(len(text) + 1) % _DATA_ALIGNMENT)
        if len(text) - 8 > MAX_HEADER_BYTES:
            raise UnsupportedValueError(
                f"The names of these {len(entries):,} tensors and the metadata need a header of more than "
                f"{MAX_HEADER_BYTES:,} bytes, which safetensors readers refuse. Split the state over "
                "several files, or move large metadata into the state."
            )
        text[:8] = (len(text) - 8).to_bytes(8, "little")
        self._text = text
        self.data_start = len(text)
        self.file_size = len(text) + sum(entry.nbytes for entry in entries)

    def sealed(self, checksums: bytes | bytearray) -> memoryview:
        """Everything that goes before the data."""
        self.checksums, packed = bytes(checksums), base64.b64encode(checksums)
        self._text[self._checksums_at : self._checksums_at + len(packed)] = packed
        self._text[_OWN_DIGEST] = header_digest(self._text, _OWN_DIGEST)
        return memoryview(self._text)

    @property
    def digest(self) -> str:
        """The header's checksum, once it is sealed."""
        return self._text[_OWN_DIGEST].decode()


def checksums_by_name(file: Header | Draft) -> dict[str, bytes]:
    """Those of each entry, in one of our files or in a draft that is sealed."""
    packed = file.checksums or b""
    return {
        entry.name: packed[DIGEST * entry.first_chunk : DIGEST * (entry.first_chunk + chunk_count(entry.nbytes))]
        for entry in file.entries
    }


def _describe(entry: Entry) -> bytes:
    offsets = f"[{entry.start},{entry.start + entry.nbytes}]"
    return f",{json_text.dumps(entry.name)}:{{{_layout(entry.dtype, entry.shape)}:{offsets}}}".encode()


@functools.lru_cache(1024)
def _layout(dtype: str, shape: tuple[int, ...]) -> str:
    code, shape = dtypes.to_header(dtype, shape)
    return f'"dtype":"{code}","shape":[{",".join(map(str, shape))}],"data_offsets"'


def checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    """The user's metadata, ready for a header."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict of strings, not a {type(metadata).__name__}.")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str) or not is_unicode(key + value):
            raise UnsupportedValueError(
                f"metadata[{key!r}]: safetensors metadata maps valid Unicode strings to such strings. "
                "Convert it with str() or json.dumps(), or put the value in the state."
            )
    reserved = [key for key in metadata if key.startswith(_OWN)]
    # Metadata that was copied from another of our files brings that file's records along.
    if reserved and _OWN + "header" not in metadata:
        raise UnsupportedValueError(f"metadata[{reserved[0]!r}]: keys that start with {_OWN!r} are reserved.")
    return {key: value for key, value in metadata.items() if not key.startswith(_OWN)}


def is_signed(head: bytes | bytearray) -> bool:
    """Whether a file that starts this way is one of ours. `SIGNED_BYTES` are enough to tell."""
    return head.startswith(SIGNATURE, 8)


def read_header(source: Source, *, verify: bool = True) -> Header:
    """Parse and check the header. Nothing it says is believed beyond the bytes that the file has."""
    text = _read_text(source)
    signed = is_signed(text)
    intact = signed and text[_OWN_DIGEST] == header_digest(text, _OWN_DIGEST)
    if signed and not intact and verify and _is_laid_out_as_ours(text):
        raise _altered(source)
    try:
        with collector.paused(len(text) // _BYTES_OF_A_ROW):
            return _checked(source, text, intact=intact, verify=verify)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise damaged(source.name, f"the header is not valid: {error}.") from error


def _checked(source: Source, text: bytearray, *, intact: bool, verify: bool) -> Header:
    table = json_text.loads(str(memoryview(text)[8:], "utf-8"), row_packer())
    metadata, own = _split_metadata(table)
    if own and not intact:
        if verify:
            is_copy = own.keys() >= {"header", "version", "checksums"} and not _is_laid_out_as_ours(text)
            if is_copy:  # and whole, as plain safetensors
                _check_size(source, _parse(source, table, metadata, {}, len(text)).file_size)
            raise _rewritten(source) if is_copy else _altered(source)
        warnings.warn(f"{source.name}: the header was changed, so only its plain tensors are read.", stacklevel=2)
        own = {}
    header = _parse(source, table, metadata, own, len(text))
    _check_size(source, header.file_size)
    return header


def _read_text(source: Source) -> bytearray:
    if not source.extent(1):
        fix = _REWIND if source.may_continue else RESTORE
        raise CorruptCheckpointError("the file is empty.", path=source.name, advice=fix)
    if source.extent(8) < 8:
        raise damaged(source.name, "the file is cut short before its header.")
    length = int.from_bytes(source.read(0, 8), "little")
    if length > MAX_HEADER_BYTES:
        raise damaged(
            source.name,
            f"the file is damaged: it claims a header of {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}.",
        )
    if (found := source.extent(8 + length)) < 8 + length:
        raise damaged(
            source.name, f"the file is cut short: it has {found:,} bytes, and its header alone needs {8 + length:,}."
        )
    return source.read(0, 8 + length)


def _altered(source: Source) -> CorruptCheckpointError:
    return damaged(source.name, "the header fails its checksum.")


def _is_laid_out_as_ours(text: bytearray) -> bool:
    """Another writer pads the header in its own way, and puts the keys in another order."""
    has_our_order = is_signed(text) or f'"{_OWN}version"'.encode() in text[SIGNED_BYTES : SIGNED_BYTES + 48]
    return len(text) % _DATA_ALIGNMENT == 0 and has_our_order


def _rewritten(source: Source) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        "another tool has saved this file again, and kept safeckpt's metadata, which no longer describes it.",
        path=source.name,
        advice="Its tensors cannot be checked. Read them with safeckpt.load(path, verify=False) or load_into(model, "
        "path, verify=False), and save them again.",
        code="rewritten",
    )


def _split_metadata(table: Any) -> tuple[dict[str, str], dict[str, str]]:
    if not isinstance(table, dict):
        raise ValueError("it is not a JSON object")
    everything = table.pop(METADATA, None) or {}
    if not isinstance(everything, dict) or not all(isinstance(value, str) for value in everything.values()):
        raise ValueError("its metadata is not a map of strings")
    return (
        {key: value for key, value in everything.items() if not key.startswith(_OWN)},
        {key.removeprefix(_OWN): value for key, value in everything.items() if key.startswith(_OWN)},
    )


def _parse(
    source: Source, table: dict[str, Any], metadata: dict[str, str], own: dict[str, str], data_start: int
) -> Header:
    if own and own["version"] != str(VERSION):
        raise CheckpointError(
            f"the file has format version {own['version']!r}, and this safeckpt reads version "
            f"{VERSION}. Upgrade safeckpt.",
            path=source.name,
        )
    entries = parse_entries(table, json_text.loads(own.pop("records")) if own else {})
    checksums = base64.b64decode(own.pop("checksums"), validate=True) if own else None
    if checksums is not None and len(checksums) != DIGEST * number_chunks(entries):
        raise ValueError("it has the wrong number of checksums")
    return Header(entries, metadata, own, checksums, data_start, data_start + data_size(entries), own.get("header"))


def _check_size(source: Source, expected: int) -> None:
    if (found := source.extent(expected)) < expected:
        raise damaged(
            source.name,
            f"the file is cut short: it has {found:,} of its {expected:,} bytes. A copy or a download did not finish.",
        )
    if not source.may_continue and source.extent(expected + 1) > expected:
        raise damaged(
            source.name, f"the file is damaged: it goes on past the {expected:,} bytes that its header describes."
        )
