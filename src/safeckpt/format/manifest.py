"""The manifest of a training checkpoint: its step, and every file that belongs to it."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import PurePosixPath
from typing import Any

import xxhash

from safeckpt.errors import CheckpointError, CorruptCheckpointError, damaged
from safeckpt.format import json_text
from safeckpt.format.index import INDEX_SUFFIX, check_file_name, shard_names

MANIFEST = "safeckpt_manifest.json"
STATE_FOLDER = "state"
SECOND_PLACE = "resume"
"""Where the entry "model" goes if a subclass or a hook has put weights of its own making at the top."""
VERSION = 1

# Entries that every checkpoint may have beside the user's.
RNG = "safeckpt:rng"
BUFFERS = "safeckpt:buffers"
BUCKETS = "safeckpt:buckets"
BASE = "safeckpt:base"
CHANGED = "safeckpt:changed"
STAGES = "safeckpt:stages"
OWN_ENTRIES = (RNG, BUFFERS, BUCKETS, BASE, CHANGED, STAGES)

# What a file is to its checkpoint.
TENSORS = "tensors"
PIECES = "pieces"
"""One rank's shards of an entry's tensors. On disk a shard is a "piece", and a skeleton an "outline"."""
PLACES = "places"
"""The list of an entry's shards."""
INDEX = "index"
"""What stands for an entry's file where an incremental save has made two of it."""
ATTACHED = "attached"
"""State that a framework or a user's hook wrote."""
CONFIG = "config"
"""What no resume reads, so that it may be edited."""


@dataclass(frozen=True)
class File:
    size: int
    checksum: str
    """That of a tensor file's header, which covers its data; of any other file's content."""
    role: str
    version: str = field(default="", compare=False)
    """For a file that a later incremental save may share: what its storage calls these contents, such as an ETag."""


def shards_behind(index: str) -> list[str]:
    """The file of the tensors that change, and that of the others."""
    return shard_names(2, 1, index.removesuffix(INDEX_SUFFIX))


@dataclass(frozen=True)
class Manifest:
    step: int
    ranks: int
    time: str
    metrics: dict[str, float]
    non_finite: list[str]
    """Some of the tensors that have diverged, so that no resume takes this checkpoint unasked."""
    entries: dict[str, dict[str, str]]
    """For each entry, its file by rank. A rank that is not listed has the same state as rank 0."""
    files: dict[str, File]
    site: list[int] | None = None
    """The ranks whose state is here, where each node has a copy of its own. The first stands for rank 0."""
    places: dict[str, str] = field(default_factory=dict)
    """For each entry whose file is only a skeleton, the file that lists its shards."""
    suspect: list[str] = field(default_factory=list)
    """Some of the other tensors that used to be finite and are not, perhaps on purpose. Only retention heeds them."""
    serial: int = 0
    """What orders a checkpoint against its mirror's where neither its step nor a host's clock can.

    In a folder of the user's naming it counts the saves, and in a run with a mirror the rollbacks.
    """

    @property
    def nbytes(self) -> int:
        """Of the files that it lists."""
        return sum(file.size for file in self.files.values())

    @property
    def is_healthy(self) -> bool:
        return not self.non_finite and not self.suspect

    @property
    def folders(self) -> list[str]:
        """Inner ones first."""
        parents = {str(parent) for name in self.files for parent in PurePosixPath(name).parents}
        return sorted(parents - {"."}, reverse=True)

    @property
    def ranks_here(self) -> Sequence[int]:
        return self.site or range(self.ranks)

    @property
    def needed(self) -> list[str]:
        """The files without which a resume would be wrong."""
        return [name for name, file in self.files.items() if file.role != CONFIG]

    @property
    def side_files(self) -> list[str]:
        """Those that a resume needs and that hold no entry, such as a second adapter's or a trainer's state."""
        of_entries = {each for files in self.entries.values() for name in files.values() for each in self.holding(name)}
        return [name for name in self.needed if name not in of_entries and self.files[name].role != PIECES]

    def holding(self, name: str) -> list[str]:
        """The files that hold the tensors of an entry's file."""
        return shards_behind(name) if self.files[name].role == INDEX else [name]

    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        return {name: self.files[name].size for name in names}

    def file_of(self, entry: str, rank: int) -> str:
        return self.entries[entry].get(str(rank), self.entries[entry]["0"])


def missing_manifest(folder: str) -> CorruptCheckpointError:
    reason = f"it has no {MANIFEST}, so it is half written, or another tool wrote it."
    return damaged(folder, reason, "unfinished")


def checksum_of(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def _own_checksum(stored: dict[str, Any]) -> str:
    """Of the meaning and not of the text, which an editor or a version control system may reflow."""
    rest = {key: value for key, value in stored.items() if key != "checksum"}
    return checksum_of(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def dump_manifest(manifest: Manifest) -> bytes:
    stored = {"version": VERSION, **asdict(manifest)}
    stored = {key: value for key, value in stored.items() if value or key not in ("suspect", "serial")}
    for name, file in stored["files"].items():
        if not file["version"]:
            del file["version"]
        # 0.1.0 opens an index if it has its first shard's checksum, and only of a config does it not check the content.
        if file["role"] == INDEX:
            first = manifest.files[shards_behind(name)[0]]
            file |= {"checksum": first.checksum, "role": CONFIG, INDEX: file["checksum"]}
    # As text: JSON has no NaN, and tools that rewrite it turn 1.0 into 1.
    stored["metrics"] = {name: repr(value) for name, value in manifest.metrics.items()}
    return json.dumps(stored | {"checksum": _own_checksum(stored)}, indent=2).encode() + b"\n"


def parse_manifest(name: str, content: bytes) -> Manifest:
    try:
        stored = json_text.loads_file(content)
        if stored["checksum"] != _own_checksum(stored):
            raise damaged(name, "the manifest fails its checksum.")
        if stored["version"] != VERSION:
            raise CheckpointError(
                f"the checkpoint has format version {stored['version']!r}, and this safeckpt reads version "
                f"{VERSION}. Upgrade safeckpt.",
                path=name,
            )
        return _checked(stored)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise damaged(name, f"the manifest is not valid: {cause}.") from error


def _checked(stored: dict[str, Any]) -> Manifest:
    manifest = Manifest(
        _typed(stored["step"], int),
        _typed(stored["ranks"], int),
        _typed(stored["time"], str),
        {name: float(_typed(value, str)) for name, value in stored["metrics"].items()},
        [_typed(name, str) for name in stored["non_finite"]],
        _typed(stored["entries"], dict),
        {name: _file(file) for name, file in stored["files"].items()},
        stored["site"] and [_typed(rank, int) for rank in stored["site"]],
        _typed(stored.get("places", {}), dict),
        [_typed(name, str) for name in stored.get("suspect", ())],
        _typed(stored.get("serial", 0), int),
    )
    for name in manifest.files:
        check_file_name(name)
        if not manifest.files.keys() >= set(manifest.holding(name)):
            raise ValueError(f"the shards of {name!r} are not among its files")
    for entry, by_rank in manifest.entries.items():
        if "0" not in by_rank or not manifest.files.keys() >= set(by_rank.values()):
            raise ValueError(f"the entry {entry!r} has no file")
    if not manifest.files.keys() >= set(manifest.places.values()):
        raise ValueError("a list of shards is not among its files")
    return manifest


def _file(stored: dict[str, Any]) -> File:
    checksum, role = (stored[INDEX], INDEX) if INDEX in stored else (stored["checksum"], stored["role"])
    return File(
        _typed(stored["size"], int), _typed(checksum, str), _typed(role, str), _typed(stored.get("version", ""), str)
    )


def _typed(value: Any, expected: type) -> Any:
    if type(value) is not expected:
        raise ValueError(f"{value!r:.40} is no {expected.__name__}")
    return value
