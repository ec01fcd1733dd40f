"""Opening and checking a training checkpoint, by its manifest. No torch."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import xxhash

from safeckpt.errors import RESTORE, CheckpointError, CorruptCheckpointError
from safeckpt.format.limits import MAX_HEADER_BYTES
from safeckpt.format.manifest import (
    MANIFEST,
    OWN_ENTRIES,
    PIECES,
    STATE_FOLDER,
    TENSORS,
    Manifest,
    checksum_of,
    parse_manifest,
)
from safeckpt.format.shard_map import ShardMap, parse_shard_map
from safeckpt.format.structure import Structure
from safeckpt.format.tree import Node, flat_tree
from safeckpt.runtime import progress
from safeckpt.storage import fs
from safeckpt.storage.locations import open_source
from safeckpt.tensorio.read.checkpoint import Checkpoint, SafetensorsPart, combined, stored_tree
from safeckpt.tensorio.read.rank_shards import OUTLINE, ShardedPart, missing_file, other_file

logger = logging.getLogger("safeckpt")

INCOMING = ".safeckpt-incoming"
UNFINISHED = ".safeckpt-unfinished"
"""Where nothing can be renamed, this file is in a checkpoint's folder while that is written or removed."""

ALL = slice(None)
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


@dataclass(frozen=True)
class View:
    """Which of a training checkpoint's files to see."""

    rank: int = 0
    own_entries: bool = False
    """Whether to see what safeckpt saved beside the user's state, such as the RNG."""
    stock: bool = False
    """Whether another tool's state files count even beside weights that safeckpt wrote."""
    checkers: int = 1
    """The number of ranks that divide among them the pieces which are only to be checked."""

    @property
    def share(self) -> slice:
        return slice(self.rank % self.checkers, None, self.checkers)


DEFAULT_VIEW = View()


def read_manifest(folder: str) -> Manifest:
    path = fs.join(folder, MANIFEST)
    try:
        return parse_manifest(path, fs.read(path, MAX_HEADER_BYTES))
    except _ABSENT:
        raise CorruptCheckpointError(
            f"it has no {MANIFEST}, so it is half written, or another tool wrote it.", path=folder, advice=RESTORE
        ) from None


def current(folder: str) -> str:
    """Where the checkpoint in `folder` is whole: one that replaces another in place is committed in a subfolder."""
    incoming = fs.join(folder, INCOMING)
    return incoming if is_committed(incoming) else folder


def is_committed(folder: str) -> bool:
    """On a mount of a bucket, a killed writer may leave half a manifest."""
    try:
        return fs.is_file(fs.join(folder, MANIFEST)) and bool(read_manifest(folder))
    except CorruptCheckpointError:
        return False
    except CheckpointError:  # of a newer version
        return True


def has_manifest(folder: str) -> bool:
    path = fs.join(folder, MANIFEST)
    return fs.is_file(path) or fs.is_link(path) or current(folder) != folder


def checksum_of_file(path: str) -> str:
    digest = xxhash.xxh3_64()
    with open_source(path) as source:
        for piece in fs.pieces_of(source):
            digest.update(piece)
    return digest.hexdigest()


def wrong_sizes(
    folder: str, manifest: Manifest, names: Sequence[str]
) -> Iterator[tuple[int | None, CorruptCheckpointError]]:
    """Each with the size that was found. None is a missing file."""
    paths = [fs.join(folder, name) for name in names]
    for name, path, found in zip(names, paths, fs.for_each(fs.size_of, paths), strict=True):
        if found is None:
            yield None, missing_file(path)
        elif found != (expected := manifest.files[name].size):
            message = f"{path}: the file has {found:,} bytes, and was saved with {expected:,}. {RESTORE}"
            yield found, CorruptCheckpointError(message)


def check_size(folder: str, manifest: Manifest, *names: str) -> None:
    for _, error in wrong_sizes(folder, manifest, names):
        raise error


def check_complete(folder: str, manifest: Manifest) -> None:
    """A quick look: whether each file that a resume needs is there, at its full size."""
    check_size(folder, manifest, *manifest.needed)


def _check_belongs(checkpoint: Checkpoint, manifest: Manifest, name: str) -> None:
    part = checkpoint.parts[0]
    if not isinstance(part, SafetensorsPart) or part.header.digest != manifest.files[name].checksum:
        raise other_file(part.name)


def _read_places(folder: str, manifest: Manifest, entry: str) -> ShardMap:
    name = manifest.places[entry]
    check_size(folder, manifest, name)
    content = fs.read(path := fs.join(folder, name))
    if checksum_of(content) != manifest.files[name].checksum:
        raise other_file(path)
    return parse_shard_map(
        path, content, {key: file.size for key, file in manifest.files.items() if file.role == PIECES}
    )


def _with_pieces(outline: Checkpoint, folder: str, manifest: Manifest, entry: str, view: View) -> Checkpoint:
    part = outline.parts[0]
    if not isinstance(part, SafetensorsPart) or OUTLINE not in part.header.own:
        raise other_file(part.name)
    pieced = ShardedPart(part, _read_places(folder, manifest, entry), folder, manifest.files, view.share)
    return Checkpoint(outline.name, outline.format, [pieced], stored_tree)


def open_training_folder(
    folder: str,
    open_file: Callable[[str], Checkpoint],
    wanted: Callable[[str], bool] | None,
    view: View,
    *,
    verify: bool,
) -> Checkpoint:
    """A dict of the entries. Those that are not `wanted` are None, unless none at all is wanted."""
    manifest = read_manifest(folder)
    names = {
        entry: manifest.file_of(entry, view.rank)
        for entry in manifest.entries
        if view.own_entries or entry not in OWN_ENTRIES
    }
    opened = {}
    for entry in list(filter(wanted, names)) or names:
        check_size(folder, manifest, names[entry])
        opened[entry] = open_file(fs.join(folder, names[entry]))
        if verify:
            _check_belongs(opened[entry], manifest, names[entry])
        if entry in manifest.places:
            opened[entry] = _with_pieces(opened[entry], folder, manifest, entry, view)

    if "model" in opened and len(manifest.entries["model"]) > 1 and not view.own_entries and not view.rank:
        logger.warning("%s: each rank saved other weights as 'model', and these are only rank 0's.", folder)

    def make_root(structure: Structure, roots: list[Node]) -> Node:
        # Weights lie bare at the top, for other readers. Any other file holds a dict of its one entry.
        nodes = {
            entry: structure.by_label(root).get(entry) if names[entry].startswith(f"{STATE_FOLDER}/") else root
            for entry, root in zip(opened, roots, strict=True)
        }
        return ["dict", *(part for entry in names for part in (entry, nodes.get(entry)))]

    checkpoint = combined(folder, "safeckpt", list(opened.values()), make_root)
    checkpoint.folder, checkpoint.has_entry_files = folder, True
    checkpoint.metadata["step"] = str(manifest.step)
    return checkpoint


def check_file(
    folder: str, manifest: Manifest, name: str, on_damage: Callable[[CorruptCheckpointError], None] | None = None
) -> None:
    path = fs.join(folder, name)
    check_size(folder, manifest, name)
    unread = manifest.files[name].size
    if manifest.files[name].role in (TENSORS, PIECES):
        with open_source(path) as source:
            part = SafetensorsPart(source, verify=True)
            # An outline's tree fits only the whole tensors.
            make_tree = (lambda _: flat_tree(0)) if OUTLINE in part.header.own else stored_tree
            checkpoint = Checkpoint(path, "safeckpt", [part], make_tree)
            _check_belongs(checkpoint, manifest, name)
            checkpoint.check(on_damage)
        unread -= sum(entry.nbytes for entry in checkpoint.entries)
    elif checksum_of_file(path) != manifest.files[name].checksum:
        raise CorruptCheckpointError("the file has changed since it was saved.", path=path, advice=RESTORE)
    progress.advance(unread)


def check_side_files(folder: str, manifest: Manifest) -> None:
    """Those that a resume needs and that hold no entry, such as a second adapter's or a trainer's state."""
    of_entries = {name for files in manifest.entries.values() for name in files.values()}
    for name in manifest.needed:
        if name not in of_entries and manifest.files[name].role != PIECES:
            check_file(folder, manifest, name)


def damage_in(folder: str, *, configs: bool, share: slice = ALL) -> list[str]:
    """A message for each damaged file or tensor, in this `share` of them. No load needs the `configs` unchanged."""
    damage: list[CorruptCheckpointError] = []
    manifest = read_manifest(folder)
    names = sorted(manifest.files if configs else manifest.needed)[share]
    progress.expect(sum(manifest.files[name].size for name in names))
    for name in names:
        try:
            check_file(folder, manifest, name, damage.append)
        except CorruptCheckpointError as error:
            damage.append(error)
    return sorted(set(map(str, damage)))
