"""Telling what a file is from its first bytes."""

import codecs
from typing import Literal, TypeAlias

from safeckpt.errors import TRUST, CorruptCheckpointError, UnsafePickleError, damaged
from safeckpt.format.header import is_signed

FileKind: TypeAlias = Literal["safetensors", "zip", "legacy", "index"]

SNIFFED_BYTES = 64

# The number that torch.save pickled first, before it wrote zips.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in (2, 3, 4, 5))

_UNPACK = "Unpack it first."
_OTHER_THINGS = (
    (b"version https://git-lfs", "a Git LFS pointer, not the file it points to. Run `git lfs pull`."),
    (b"/annex/objects/", "a git-annex pointer, not the file it points to. Run `git annex get`."),
    (
        (b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--"),
        "an HTML page, so a download failed or fetched the page around the file. Download the file itself.",
    ),
    ((b"\x1f\x8b", b"bzh", b"\xfd7zxz", b"\x28\xb5\x2f\xfd"), f"a compressed file. {_UNPACK}"),
    (b"gguf", "a GGUF file, which safeckpt does not read. Load the model's safetensors weights."),
    (b"\x89hdf", "an HDF5 file, which safeckpt does not read. Load the model's safetensors weights."),
    (b"\x93numpy", "a NumPy array. Read it with numpy.load."),
)


def is_zip(head: bytes) -> bool:
    return head.startswith(b"PK\x03\x04")


def is_legacy(head: bytes) -> bool:
    """Whether a pickle that starts this way is from torch.save."""
    return _LEGACY_MAGIC in head or _LEGACY_MAGIC.startswith(head[4:])


def sniff(name: str, head: bytes) -> FileKind:
    """Raises for something that is no checkpoint, and says what it is."""
    # One of ours with a damaged length must not pass for another format.
    if len(head) <= 8 or is_signed(head) or head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if is_zip(head):
        return "zip"
    if head.startswith(_PICKLE_STARTS):
        if is_legacy(head):
            return "legacy"
        raise UnsafePickleError(
            "this is a plain pickle, or a damaged checkpoint.", advice=f"If you trust it, {TRUST}.", path=name
        )
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "index"
    text = head.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if text.startswith(b"{") and b"\0" not in head[:8]:
        return "index"
    for starts, description in _OTHER_THINGS:
        if text.startswith(starts):
            raise CorruptCheckpointError(f"this is {description}", path=name)
    if not any(head):
        raise damaged(name, "the file starts with zeros, as after a crash or a cut copy.")
    if head[4:8] == b"\0\0\0\0":
        return "safetensors"
    raise damaged(name, f"the file is damaged, or is no checkpoint: it starts {head[:24]!r}.")
