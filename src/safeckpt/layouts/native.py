"""safeckpt's own training checkpoint: a manifest, and the files that it lists."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cached_property

import xxhash

from safeckpt.errors import CheckpointError, CorruptCheckpointError, Problem, damaged, some_of
from safeckpt.format.limits import MAX_HEADER_BYTES
from safeckpt.format.manifest import (
    ATTACHED,
    CONFIG,
    MANIFEST,
    OWN_ENTRIES,
    PIECES,
    STATE_FOLDER,
    TENSORS,
    Manifest,
    checksum_of,
    missing_manifest,
    parse_manifest,
)
from safeckpt.format.shard_map import parse_shard_map
from safeckpt.format.structure import Structure
from safeckpt.format.tree import Node, flat_tree
from safeckpt.layouts.base import Depth, Layout, Purpose, Scope, View
from safeckpt.layouts.files import weight_checks
from safeckpt.layouts.files.opener import Opener, Wanted, opened
from safeckpt.layouts.huggingface import WeightsFolder
from safeckpt.layouts.trainer import TRAINER_STATE
from safeckpt.runtime import progress
from safeckpt.runtime.log import logger
from safeckpt.runtime.switches import as_is_advice, is_taken_as_is
from safeckpt.storage import fs
from safeckpt.storage.common.names import INCOMING, UNFINISHED
from safeckpt.tensorio.read.checkpoint import Checkpoint, OnDamage, SafetensorsPart, combined, stored_tree
from safeckpt.tensorio.read.rank_shards import OUTLINE, ShardedPart, missing_file, other_file

# Every checkpoint of ours has this file, so it shows one that has lost its manifest.
_RANDOM_STATE = f"{STATE_FOLDER}/safeckpt_rng.safetensors"


class NativeCheckpoint(Layout):
    is_training = True

    def matches(self) -> bool:
        path, self.folder = fs.join(self.path, MANIFEST), _where_whole(self.path)
        self.has_manifest = self.is_finished = fs.is_file(path) or fs.is_link(path) or self.folder != self.path
        return self.has_manifest or any(fs.is_file(fs.join(self.path, name)) for name in (UNFINISHED, _RANDOM_STATE))

    @cached_property
    def manifest(self) -> Manifest | None:
        manifest = read_manifest(self.folder) if self.has_manifest else None
        return _as_it_is(self.folder, manifest) if manifest and is_taken_as_is(self.folder) else manifest

    @property
    def is_frameworks(self) -> bool:
        return self.manifest is not None and (
            TRAINER_STATE in self.manifest.files or "accelerator" in self.manifest.entries
        )

    @cached_property
    def files(self) -> dict[str, str]:
        entries = self.manifest.entries if self.manifest else {}
        return {entry: fs.join(self.folder, by_rank["0"]) for entry, by_rank in entries.items()}

    def open(self, opener: Opener, wanted: Wanted | None, view: View) -> Checkpoint:
        if self.manifest is not None:
            return _open(self.folder, self.manifest, opener, wanted, view)
        if fs.is_file(fs.join(self.path, UNFINISHED)):
            reason = "its save has not finished, or it is being removed."
            raise damaged(self.path, reason, "unfinished")
        logger.warning("%s has lost its manifest, so only its weights are read.", self.path)
        return WeightsFolder(self.listing).open(opener, wanted, view)

    def problems(self, scope: Scope) -> Iterator[Problem]:
        if (manifest := self.manifest) is None:
            raise missing_manifest(self.path)
        for error in wrong_sizes(self.folder, manifest.sizes(manifest.needed)):
            yield self._advised(error.problem)
        yield from scope.if_renamed(self.folder, manifest.step)
        if manifest.non_finite and scope.purpose is Purpose.RESUME:
            reason = f"it has {diverged(manifest)}."
            yield Problem("nan-weights", self.folder, reason)
        if scope.depth is Depth.SIDE_FILES:
            yield from self._damage_in(manifest, manifest.side_files)
        elif scope.depth is Depth.BYTES:
            names = manifest.files if scope.purpose is Purpose.VERIFY else manifest.needed
            yield from self._damage_in(manifest, sorted(names)[scope.share], scope.to_load)

    def _damage_in(self, manifest: Manifest, names: list[str], cached: bool = False) -> Iterator[Problem]:
        progress.expect(sum(manifest.sizes(names).values()))
        for name in names:
            damage: list[CorruptCheckpointError] = []
            try:
                check_file(self.folder, manifest, name, damage.append, cached=cached)
            except CorruptCheckpointError as error:
                damage.append(error)
            yield from sorted(self._advised(error.problem) for error in damage)

    def _advised(self, problem: Problem) -> Problem:
        """People edit a trainer's state, and delete an optimizer, on purpose."""
        assert self.manifest is not None
        name = fs.relative(problem.path or self.folder, self.folder)
        if name in _as_it_is(self.folder, self.manifest).needed or name not in self.manifest.needed:
            return problem
        return problem._replace(advice=f"{problem.advice} {as_is_advice(self.folder)}".lstrip())

    def warnings(self, scope: Scope) -> Iterator[Problem]:
        manifest = self.manifest
        assert manifest is not None
        configs = sorted(manifest.files.keys() - set(manifest.needed)) if scope.depth is Depth.BYTES else []
        for edit in self._damage_in(manifest, configs):
            yield Problem("changed-config", edit.path, f"{edit.reason} No resume needs it.", is_warning=True)
        with opened(self.path, lambda opener: self.open(opener, None, View())) as checkpoint:
            yield from weight_checks.warnings_of_state(checkpoint, self.path)


def _as_it_is(folder: str, manifest: Manifest) -> Manifest:
    """Without the entries whose files are gone, and with a framework's files free to be edited. Weights must stay."""

    def files_of(entry: str) -> list[str]:
        names = [each for name in manifest.entries[entry].values() for each in (name, *manifest.holding(name))]
        return [*names, *([manifest.places[entry]] if entry in manifest.places else [])]

    others = [entry for entry in manifest.entries if not entry.startswith("model") and entry not in OWN_ENTRIES]
    gone = {
        entry
        for entry in others
        if not any(fs.exists(fs.join(folder, name)) for name in manifest.entries[entry].values())
    }
    unneeded = {name for entry in gone for name in files_of(entry)}
    unneeded |= {name for name, file in manifest.files.items() if file.role == ATTACHED}
    if not fs.exists(fs.join(folder, TRAINER_STATE)):
        unneeded.discard(TRAINER_STATE)
    return dataclasses.replace(
        manifest,
        entries={entry: files for entry, files in manifest.entries.items() if entry not in gone},
        places={entry: name for entry, name in manifest.places.items() if entry not in gone},
        files={
            name: dataclasses.replace(file, role=CONFIG) if name in unneeded else file
            for name, file in manifest.files.items()
        },
    )


def diverged(manifest: Manifest) -> str:
    return f"NaN or infinite parameters, buffers or optimizer state, such as {some_of(manifest.non_finite, 3)}"


def read_manifest(folder: str) -> Manifest:
    path = fs.join(folder, MANIFEST)
    try:
        return parse_manifest(path, fs.read(path, MAX_HEADER_BYTES))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise missing_manifest(folder) from None


def is_committed(folder: str) -> bool:
    """On a mount of a bucket, a killed writer may leave half a manifest."""
    try:
        return fs.is_file(fs.join(folder, MANIFEST)) and bool(read_manifest(folder))
    except CorruptCheckpointError:
        return False
    except CheckpointError:  # of a newer version
        return True


def _where_whole(folder: str) -> str:
    """A checkpoint that replaces another in place is first committed in a subfolder."""
    incoming = fs.join(folder, INCOMING)
    return incoming if is_committed(incoming) else folder


def own_manifest(path: str, step: int | None = None) -> Manifest | None:
    """None for anything that this version cannot show to be a checkpoint of this step, written here."""
    try:
        manifest = None if fs.is_link(path) else read_manifest(_where_whole(path))
    except CheckpointError:
        return None
    return manifest if manifest is not None and step in (None, manifest.step) else None


def checksum_of_file(path: str) -> str:
    digest = xxhash.xxh3_64()
    with fs.open_file(path) as source:
        for chunk in fs.chunks_of(source):
            digest.update(chunk)
    return digest.hexdigest()


def wrong_sizes(folder: str, sizes: Mapping[str, int]) -> Iterator[CorruptCheckpointError]:
    paths = [fs.join(folder, name) for name in sizes]
    for path, expected, found in zip(paths, sizes.values(), fs.for_each(fs.size_of, paths), strict=True):
        if found is None:
            yield missing_file(path)
        elif found != expected:
            reason = f"the file has {found:,} bytes, and was saved with {expected:,}."
            yield damaged(path, reason)


def _check_size(folder: str, manifest: Manifest, name: str) -> None:
    for error in wrong_sizes(folder, manifest.sizes([name])):
        raise error


def _check_belongs(checkpoint: Checkpoint, manifest: Manifest, name: str) -> None:
    for part, held in zip(checkpoint.parts, manifest.holding(name), strict=False):
        if not isinstance(part, SafetensorsPart) or part.header.digest != manifest.files[held].checksum:
            raise other_file(part.name)


def check_file(
    folder: str, manifest: Manifest, name: str, on_damage: OnDamage | None = None, *, cached: bool = False
) -> None:
    path = fs.join(folder, name)
    _check_size(folder, manifest, name)
    unread = manifest.files[name].size
    if manifest.files[name].role in (TENSORS, PIECES):
        with fs.open_file(path) as source:
            part = SafetensorsPart(source, verify=True)
            # A skeleton's tree fits only the whole tensors, and a shard's only all the shards.
            make_tree = (lambda _: flat_tree(0)) if OUTLINE in part.header.own else stored_tree
            checkpoint = Checkpoint(path, "safeckpt", [part], make_tree)
            _check_belongs(checkpoint, manifest, name)
            checkpoint.check(on_damage, cached=cached)
        unread -= sum(entry.nbytes for entry in checkpoint.entries)
    elif checksum_of_file(path) != manifest.files[name].checksum:
        raise damaged(path, "the file has changed since it was saved.")
    progress.advance(unread)


def _with_shards(skeleton: Checkpoint, folder: str, manifest: Manifest, entry: str, view: View) -> Checkpoint:
    part, name = skeleton.parts[0], manifest.places[entry]
    if not isinstance(part, SafetensorsPart) or OUTLINE not in part.header.own:
        raise other_file(part.name)
    _check_size(folder, manifest, name)
    content = fs.read(path := fs.join(folder, name))
    if checksum_of(content) != manifest.files[name].checksum:
        raise other_file(path)
    sizes = {key: file.size for key, file in manifest.files.items() if file.role == PIECES}
    sharded = ShardedPart(part, parse_shard_map(path, content, sizes), folder, manifest.files, view.share)
    return Checkpoint(skeleton.name, skeleton.format, [sharded], stored_tree)


def _open(folder: str, manifest: Manifest, opener: Opener, wanted: Wanted | None, view: View) -> Checkpoint:
    """A dict of the entries. Those that are not `wanted` are None, unless none at all is wanted."""
    names = {
        entry: manifest.file_of(entry, view.rank)
        for entry in manifest.entries
        if view.own_entries or entry not in OWN_ENTRIES
    }
    members = {}
    for entry in list(filter(wanted, names)) or names:
        _check_size(folder, manifest, names[entry])
        members[entry] = opener.file(fs.join(folder, names[entry]))
        if opener.verify:
            _check_belongs(members[entry], manifest, names[entry])
        if entry in manifest.places:
            members[entry] = _with_shards(members[entry], folder, manifest, entry, view)
    if "model" in members and len(manifest.entries["model"]) > 1 and not view.own_entries and not view.rank:
        logger.warning("%s: each rank saved other weights as 'model', and these are only rank 0's.", folder)

    def make_root(structure: Structure, roots: list[Node]) -> Node:
        # Weights lie bare at the top, for other readers. Any other file holds a dict of its one entry.
        nodes = {
            entry: structure.by_label(root).get(entry) if names[entry].startswith(f"{STATE_FOLDER}/") else root
            for entry, root in zip(members, roots, strict=True)
        }
        return ["dict", *(part for entry in names for part in (entry, nodes.get(entry)))]

    checkpoint = combined(folder, "safeckpt", list(members.values()), make_root)
    checkpoint.folder, checkpoint.has_entry_files, checkpoint.manifest = folder, True, manifest
    checkpoint.metadata["step"] = str(manifest.step)
    return checkpoint
