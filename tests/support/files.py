"""Looking inside files and forging them, written from docs/reference/format.md and not from the source."""

import errno
import json
import os
from pathlib import Path

import safetensors
import xxhash


def stock_tensors(path):
    with safetensors.safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def split(path):
    """The parsed header, and the data."""
    content = Path(path).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:start]), content[start:]


def sealed(header):
    """All that goes before the data, with a checksum that is good."""
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 4096)
    text = len(text).to_bytes(8, "little") + text
    return text[:44] + xxhash.xxh3_64_hexdigest(text[:44] + text[60:]).encode() + text[60:]


def forge(path, change):
    """Apply `change` to the header and make its checksum good again, so that the inner checks are reached."""
    header, data = split(path)
    change(header)
    Path(path).write_bytes(sealed(header) + data)


def forge_manifest(folder, manifest):
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())
    Path(folder, "safeckpt_manifest.json").write_text(json.dumps(rest | {"checksum": checksum}))


def forge_tree(path, root, shared=()):
    tree = json.dumps({"root": root, "shared": list(shared)})
    forge(path, lambda header: header["__metadata__"].update({"safeckpt.tree": tree}))


def flip(path, offset, mask=1):
    """Flip bits of one byte. A negative offset counts from the end."""
    with open(path, "r+b") as file:
        file.seek(offset, 2 if offset < 0 else 0)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ mask]))


def offset_of(path, name):
    """Where a tensor's data starts in the file."""
    header, data = split(path)
    return Path(path).stat().st_size - len(data) + header[name]["data_offsets"][0]


def count_bytes_read(monkeypatch):
    """A list that grows by the size of each read."""
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(preadv(*arguments)) or counts[-1])
    return counts


def full_disk(*_):
    """In place of os.pwrite."""
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
