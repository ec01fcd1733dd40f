"""From whatever a user points at to an open checkpoint. Formats are told by content."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from safeckpt.errors import RESTORE, CorruptCheckpointError, UnsafePickleError, UnsupportedValueError
from safeckpt.format.index import parse_index
from safeckpt.format.limits import MAX_HEADER_BYTES
from safeckpt.format.sniff import SNIFFED_BYTES, FileKind, sniff
from safeckpt.layouts import framework, hub, huggingface
from safeckpt.layouts.files import safetensors_file, weights_index
from safeckpt.layouts.native import DEFAULT_VIEW, UNFINISHED, View, current, has_manifest, open_training_folder
from safeckpt.storage import fs
from safeckpt.storage.common.interface import Source
from safeckpt.storage.locations import PathOrFile, open_source, path_of
from safeckpt.tensorio import in_flight
from safeckpt.tensorio.read.checkpoint import Checkpoint, SafetensorsPart, stored_tree
from safeckpt.tensorio.read.rank_shards import OUTLINE, refuse_outline

logger = logging.getLogger("safeckpt")

Wanted: TypeAlias = Callable[[str], bool]
"""Picks top-level entries. Where each is a file of its own, the others are not even opened."""

# An overwrite may remove shards between our reading the index and opening them.
_ATTEMPTS = 10


def under(entry: str | None) -> Wanted | None:
    """Picks the top-level entry that a dotted path starts with."""
    if entry is not None and not isinstance(entry, str):
        raise TypeError(f"entry takes a dotted path as a string, such as 'models.1', not {entry!r}.")
    return entry.partition(".")[0].__eq__ if entry else None


@contextmanager
def open_checkpoint(
    f: PathOrFile,
    *,
    verify: bool = True,
    wanted: Wanted | None = None,
    encoding: str = "utf-8",
    view: View = DEFAULT_VIEW,
    trust_pickle: bool = False,
) -> Iterator[Checkpoint]:
    """`encoding` is that of the strings in a pickle from Python 2. `view` applies to a training checkpoint."""
    snapshot = None
    if hub.is_named_by(f):
        f = hub.download(str(f))
        snapshot = os.path.dirname(f)
    if (path := path_of(f)) is not None:
        in_flight.wait_for(path)
    for attempts_left in reversed(range(_ATTEMPTS)):
        before = None if path is None else huggingface.version(path)
        with ExitStack() as files:
            opener = _Opener(files, verify, encoding, trust_pickle)
            try:
                checkpoint = opener.file(f, wanted) if path is None else opener.path(path, wanted, view)
            except (CorruptCheckpointError, FileNotFoundError):
                if attempts_left and path is not None and huggingface.version(path) != before:
                    continue
                raise
            checkpoint.folder = checkpoint.folder or snapshot
            yield checkpoint
            return


def kind_of(source: Source) -> FileKind:
    return sniff(source.name, bytes(source.read(0, source.extent(SNIFFED_BYTES))))


class _Opener:
    """Every file stays open until the end, so a checkpoint that is replaced meanwhile is still read whole."""

    def __init__(self, files: ExitStack, verify: bool, encoding: str, trust_pickle: bool) -> None:
        self._trust_pickle = trust_pickle
        self._files = files
        self._verify = verify
        self._encoding = encoding

    def path(self, path: str, wanted: Wanted | None, view: View) -> Checkpoint:
        if not fs.is_folder(path):
            return self.file(path, wanted)
        folder = huggingface.behind_cache_entry(path)
        if has_manifest(folder):
            return open_training_folder(current(folder), self.file, wanted, view, verify=self._verify)
        if fs.is_file(fs.join(folder, UNFINISHED)):
            raise CorruptCheckpointError(
                "its save has not finished, or it is being removed.", path=folder, advice=RESTORE
            )
        if framework.has_lost_its_manifest(folder):
            logger.warning("%s has lost its manifest, so only its weights are read.", folder)
        members = huggingface.training_members(folder, need_weights=not view.stock)
        # Beside weights that safeckpt wrote, another tool's state files are from an earlier save.
        if members and (view.stock or not huggingface.is_ours(members["model"])):
            opened = {key: self.file(file) for key, file in members.items() if wanted is None or wanted(key)}
            checkpoint = huggingface.training_checkpoint(folder, members, opened)
        else:
            checkpoint = self.file(huggingface.weights_in(folder), wanted)
        checkpoint.folder = folder
        return checkpoint

    def file(self, f: PathOrFile, wanted: Wanted | None = None, *, as_shard: bool = False) -> Checkpoint:
        source = self._files.enter_context(open_source(f))
        try:
            return self._by_content(f, source, as_shard)
        except (UnsafePickleError, UnsupportedValueError):
            if not self._trust_pickle:
                raise
        from safeckpt.layouts.torch_save.trusted import open_trusted

        return open_trusted(source, wanted, self._encoding)

    def _by_content(self, f: PathOrFile, source: Source, as_shard: bool) -> Checkpoint:
        kind = kind_of(source)
        if kind == "index":
            return self._index(source, path_of(f), as_shard)
        if kind == "safetensors":
            part = SafetensorsPart(source, verify=self._verify)
            self._files.callback(source.leave_at, part.size)
            if OUTLINE in part.header.own:
                return Checkpoint(part.name, "safeckpt", [part], refuse_outline)
            if part.header.own and "shard" not in part.header.own:
                return Checkpoint(part.name, "safeckpt", [part], stored_tree, part.header.metadata)
            return safetensors_file.checkpoint_of(part)
        from safeckpt.layouts.torch_save.loader import open_pickle  # only pickles need torch

        return open_pickle(source, zipped=kind == "zip", verify=self._verify, encoding=self._encoding)

    def _index(self, source: Source, path: str | None, as_shard: bool) -> Checkpoint:
        index = parse_index(source.name, source.read(0, source.extent(MAX_HEADER_BYTES)))
        if path is None or as_shard:
            raise CorruptCheckpointError("this is an index of shards. Pass its path, or its folder.", path=source.name)
        folder = fs.parent(path)
        weights_index.check_present(path, index)
        members = {shard: self.file(fs.join(folder, shard), as_shard=True) for shard in index.shards}
        checkpoint = weights_index.joined(path, index, members, verify=self._verify)
        checkpoint.folder = folder or os.curdir
        return checkpoint
