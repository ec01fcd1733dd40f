"""Committing a weights folder in the Hugging Face layout, over any earlier layout.

Readers prefer `model.safetensors` to the index. So the one step that commits is the rename of that
file; for shards over shards, the rename of the index; and for shards over that file, its removal. diffusers
prefers the index, so for it the rename or the removal of that commits.
"""

import contextlib
import itertools
import re
from collections.abc import Mapping

from safeckpt.commit.protocol import Committer, Staged, commit
from safeckpt.core.flat import Flat
from safeckpt.errors import CheckpointError, CorruptCheckpointError, some_of
from safeckpt.format import index as layout
from safeckpt.format.header import SIGNED_BYTES, Draft, Header, checksums_by_name, is_signed, read_header
from safeckpt.format.index import ADAPTER_WEIGHTS, DIFFUSERS_WEIGHTS, INDEX_SUFFIX, WEIGHTS
from safeckpt.format.limits import MAX_HEADER_BYTES
from safeckpt.format.manifest import INDEX, MANIFEST
from safeckpt.layouts.native import check_file, read_manifest
from safeckpt.runtime import progress
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common.interface import Fence, Sink, naming
from safeckpt.storage.common.names import WEIGHTS_LOCK
from safeckpt.storage.common.retrying import retrying
from safeckpt.storage.lock import acquire, blaming_a_lost_lock
from safeckpt.tensorio.write.flat_file import draft_of, write_values

_DIFFUSERS = re.compile(r"diffusion_pytorch_model\b(?P<variant>\.(?!safetensors|bin)|.*\.index\.(?!json))?.*")


def store_folder(
    flat: Flat,
    folder: str,
    metadata: Mapping[str, str],
    *,
    name: str = WEIGHTS,
    configs: Mapping[str, bytes],
    shard_size: int | None,
    durable: bool,
) -> str:
    """Returns the path of the weights, or of their index. Bare weights take the name that diffusers' had there."""
    if name == WEIGHTS and not configs and any(map(_DIFFUSERS.fullmatch, fs.names_in(folder))):
        name = DIFFUSERS_WEIGHTS
    tree = flat.stored_tree()
    spans = layout.split_into_shards(flat.entries, shard_size)
    drafts = []
    for number, span in enumerate(spans, 1):
        own = {"tree": tree} if number == 1 else {}
        if len(spans) > 1:
            own["shard"] = f"{number}/{len(spans)}"
        drafts.append(Draft(flat.entries[span], metadata, own))
    progress.expect(sum(entry.nbytes for entry in flat.entries))

    def attempt() -> None:
        fs.make_folder(folder, durable=durable)
        with (
            contextlib.closing(acquire(fs.join(folder, WEIGHTS_LOCK), wait=True)) as lock,
            blaming_a_lost_lock(lock.check),
        ):
            committer = _WeightsCommitter(folder, name, configs, lock.check, durable)
            committer.refuse_other_kind()
            committer.recover()
            if len(drafts) == 1:
                committer.write_single(drafts[0], flat)
            else:
                committer.write_shards(drafts, spans, flat)
            committer.clear_away_others()

    with naming(folder, saving=True):
        retrying(attempt)
    return fs.join(folder, name + INDEX_SUFFIX * (len(drafts) > 1))


def is_in_checkpoint(flat: Flat, folder: str, name: str) -> bool:
    """Whether `folder` is a training checkpoint with these very weights. Scripts often save both to one place."""
    if not fs.exists(fs.join(folder, MANIFEST)):
        return False
    manifest = read_manifest(folder)
    if (stored := next((each for each in (name, name + INDEX_SUFFIX) if each in manifest.files), None)) is None:
        return False
    write_values(None, draft := draft_of(flat, {}), flat.values)
    if manifest.files[stored].role == INDEX:
        is_same = _contents_of(
            *(_header_of(fs.join(folder, each)) for each in manifest.holding(stored))
        ) == _contents_of(draft)
    else:
        is_same = draft.digest == manifest.files[stored].checksum
    for each in {stored, *manifest.holding(stored)} if is_same else ():
        check_file(folder, manifest, each)
    return is_same


def _header_of(path: str) -> Header:
    with fs.open_file(path) as source:
        return read_header(source)


def _contents_of(*files: Header | Draft) -> dict[str, object]:
    checksums = {name: packed for file in files for name, packed in checksums_by_name(file).items()}
    return {each.name: (each.dtype, each.shape, checksums[each.name]) for file in files for each in file.entries}


class _WeightsCommitter(Committer):
    def __init__(self, folder: str, name: str, configs: Mapping[str, bytes], fence: Fence, durable: bool) -> None:
        self._folder, self._name, self._configs, self._durable = folder, name, configs, durable
        self.fence, self._index_name = fence, name + INDEX_SUFFIX
        self._unpublished = contextlib.ExitStack()
        """Whole files under temporary names. Closing it renames them, the last one first."""
        self._index, self._hides_index = b"", False

    def _path(self, name: str) -> str:
        return fs.join(self._folder, name)

    def _file(self, name: str, size: int) -> contextlib.AbstractContextManager[Sink]:
        # A link here, as in the Hub cache, leads to a file that other folders share.
        return fs.atomic_file(
            self._path(name), size, self.fence, durable=self._durable, follow_link=False, sync_name=False
        )

    def _sync(self) -> None:
        if self._durable:
            fs.sync_folder(self._folder)

    def refuse_other_kind(self) -> None:
        """A folder with both a model and an adapter means different things to different readers."""
        name = self._name
        if fs.exists(self._path(MANIFEST)):
            raise CheckpointError(
                "it is a training checkpoint, which other weights would damage. Save elsewhere.", path=self._folder
            )
        present = fs.names_in(self._folder)
        if "model_index.json" in present:
            raise CheckpointError(
                "it is a diffusers pipeline, which would not find weights at its top. Save to the model's subfolder.",
                path=self._folder,
            )
        others = [each for each in present if name != DIFFUSERS_WEIGHTS and _DIFFUSERS.fullmatch(each)]
        others += [self._index_name] if name == ADAPTER_WEIGHTS else [ADAPTER_WEIGHTS]
        if name != WEIGHTS and not self._misnamed():
            others += [WEIGHTS, WEIGHTS + INDEX_SUFFIX]
        for other in others:
            if other in present:
                raise CheckpointError(
                    f"it holds {other}, which readers would take along with the new {name}, or "
                    "in its place. Save to another folder, or remove that file.",
                    path=self._folder,
                )

    def _misnamed(self) -> list[str]:
        """What 0.1.0 wrote for a diffusers model, under names that diffusers does not look for."""
        names = [name for name in fs.names_in(self._folder) if name == WEIGHTS or name.startswith("model-")]
        if self._name != DIFFUSERS_WEIGHTS or not all(is_signed(self._read(n, SIGNED_BYTES) or b"") for n in names):
            return []
        return [WEIGHTS + INDEX_SUFFIX, *names] if names else []

    def clear_away_others(self) -> None:
        if self._name != DIFFUSERS_WEIGHTS:
            return
        self._remove(self._misnamed())
        self._sync()
        found = map(_DIFFUSERS.fullmatch, fs.names_in(self._folder))
        if variants := [match[0] for match in found if match and match["variant"]]:
            logger.warning("%s still has the old weights in %s, for variant=.", self._folder, some_of(variants, 2))

    def write_single(self, draft: Draft, flat: Flat) -> None:
        with self._unpublished:
            self._stage_configs()
            write_values(self._unpublished.enter_context(self._file(self._name, draft.file_size)), draft, flat.values)
            commit(self, Staged(self._folder, {}, ()))
        if self._name != ADAPTER_WEIGHTS:
            listed = self._listed_shards() or set()
            self._remove([self._index_name])
            if listed and self._name == DIFFUSERS_WEIGHTS:
                self._sync()
            self._remove_shards(listed, keep=set())

    def write_shards(self, drafts: list[Draft], spans: list[slice], flat: Flat) -> None:
        listed = self._listed_shards() or set()
        taken = listed.union(fs.names_in(self._folder))
        generations = (layout.shard_names(len(drafts), generation, self._name) for generation in itertools.count(1))
        shards = dict(zip(next(names for names in generations if taken.isdisjoint(names)), drafts, strict=True))
        try:
            for (name, draft), span in zip(shards.items(), spans, strict=True):
                with self._file(name, draft.file_size) as sink:
                    write_values(sink, draft, flat.values[span])
            entries = {name: draft.entries for name, draft in shards.items()}
            self._index = layout.dump_index(entries, {name: draft.digest for name, draft in shards.items()})
            # While the single file hides the index, one sync serves for the shards' names and for the index's.
            self._hides_index = fs.exists(self._path(self._name))
            is_one_sync = self._hides_index and self._name == WEIGHTS
            sizes = {name: draft.file_size for name, draft in shards.items()}
            with self._unpublished:
                self._stage_configs()
                commit(self, Staged(self._folder, sizes, [""] * (self._durable and not is_one_sync)))
        except BaseException:
            with contextlib.suppress(OSError, CheckpointError):  # the first failure is the one to report
                committed = self._listed_shards() or set()
                self._remove([name for name in shards if name not in committed])
            raise
        self._remove_shards(listed, keep=set(shards))

    def _stage_configs(self) -> None:
        """Those that differ. They are published straight after the weights."""
        for name, content in self._configs.items():
            if self._read(name, len(content) + 1) != content:
                fs.make_folder(fs.parent(self._path(name)), durable=self._durable)
                sink = self._unpublished.enter_context(self._file(name, len(content)))
                sink.write(memoryview(content), 0)
                sink.flush()

    def publish(self, staged: Staged) -> None:
        if self._index:
            with self._file(self._index_name, len(self._index)) as sink:
                sink.write(memoryview(self._index), 0)
        if self._hides_index:
            self._sync()
            self._remove([self._name])
        self._unpublished.close()
        self._sync()

    def _read(self, name: str, most: int = MAX_HEADER_BYTES) -> bytes | None:
        try:
            return fs.read(self._path(name), most)
        except FileNotFoundError:
            return None

    def _listed_shards(self) -> set[str] | None:
        """The shards of the present index. None if that is damaged, so that any file may be one."""
        content = self._read(self._index_name)
        try:
            return set() if content is None else set(layout.parse_index(self._index_name, content).shards)
        except CorruptCheckpointError:
            return None

    def recover(self) -> None:
        """Free the space that a killed save took, before taking more."""
        own = {self._name, self._index_name, *self._configs}
        fs.storage_of(self._folder).drop_unfinished(
            self._folder, self.fence, lambda name: name in own or bool(layout.SHARD_NAME.fullmatch(name))
        )
        if (listed := self._listed_shards()) is not None:
            unlisted = (name for name in self._shard_like() if name not in listed)
            self._remove([name for name in unlisted if is_signed(self._read(name, SIGNED_BYTES) or b"")])

    def _shard_like(self) -> list[str]:
        names, is_diffusers = fs.names_in(self._folder), self._name == DIFFUSERS_WEIGHTS
        return [
            name for name in names if (match := layout.SHARD_NAME.fullmatch(name)) and bool(match[1]) == is_diffusers
        ]

    def _remove_shards(self, listed: set[str], keep: set[str]) -> None:
        old = {name for name in fs.names_in(self._folder) if name in listed and name.endswith(".safetensors")}
        self._remove(sorted(old.union(self._shard_like()) - keep - {self._name}))

    def _remove(self, names: list[str]) -> None:
        fs.for_each(lambda path: fs.remove(path, self.fence), list(map(self._path, names)))
