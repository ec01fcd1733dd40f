"""Opening a file by its content: safetensors, an index of shards, or a pickle from `torch.save`."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from safeckpt.errors import CheckpointError, CorruptCheckpointError, UnsafePickleError, UnsupportedValueError
from safeckpt.format.index import WEIGHT_NAMES, parse_index
from safeckpt.format.limits import MAX_HEADER_BYTES
from safeckpt.format.sniff import SNIFFED_BYTES, FileKind, sniff
from safeckpt.layouts.files import safetensors_file, weights_index
from safeckpt.storage import fs
from safeckpt.storage.common.interface import Source
from safeckpt.storage.locations import PathOrFile, open_source, path_of
from safeckpt.tensorio.read.checkpoint import Checkpoint, SafetensorsPart

Wanted: TypeAlias = Callable[[str], bool]
"""Picks top-level entries. Where each is a file of its own, the others are not even opened."""

# An overwrite may remove shards between our reading the index and opening them.
_ATTEMPTS = 10


def kind_of(source: Source) -> FileKind:
    return sniff(source.name, bytes(source.read(0, source.extent(SNIFFED_BYTES))))


@dataclass
class Opener:
    """Every file stays open until the end, so a checkpoint that is replaced meanwhile is still read whole."""

    files: ExitStack
    verify: bool = True
    encoding: str = "utf-8"
    """That of the strings in a pickle from Python 2."""
    trust_pickle: bool = False

    def file(self, f: PathOrFile, wanted: Wanted | None = None, *, as_shard: bool = False) -> Checkpoint:
        source = self.files.enter_context(open_source(f))
        if (path := path_of(f) or "").endswith(".distcp") or os.path.basename(path) == ".metadata":
            reason = "this is only one file of a torch.distributed.checkpoint folder."
            raise CheckpointError(reason, path=path, advice=f"Pass the folder, {fs.parent(path) or os.curdir}.")
        try:
            checkpoint = self._by_content(f, source, as_shard)
            if not (self.trust_pickle and checkpoint.unreadable):
                return checkpoint
        except (UnsafePickleError, UnsupportedValueError):
            if not self.trust_pickle:
                raise
        from safeckpt.layouts.torch_save.trusted import open_trusted

        return open_trusted(source, wanted, self.encoding)

    def _by_content(self, f: PathOrFile, source: Source, as_shard: bool) -> Checkpoint:
        kind = kind_of(source)
        if kind == "index":
            return self._index(source, path_of(f), as_shard)
        if kind == "safetensors":
            part = SafetensorsPart(source, verify=self.verify)
            self.files.callback(source.leave_at, part.size)
            return safetensors_file.checkpoint_of(part)
        from safeckpt.layouts.torch_save.loader import open_pickle  # only pickles need torch

        return open_pickle(source, zipped=kind == "zip", verify=self.verify, encoding=self.encoding)

    def _index(self, source: Source, path: str | None, as_shard: bool) -> Checkpoint:
        index = parse_index(source.name, source.read(0, source.extent(MAX_HEADER_BYTES)))
        if path is None or as_shard:
            raise CorruptCheckpointError("this is an index of shards. Pass its path, or its folder.", path=source.name)
        folder = fs.parent(path)
        weights_index.check_present(path, index)
        members = {shard: self.file(fs.join(folder, shard), as_shard=True) for shard in index.shards}
        checkpoint = weights_index.joined(path, index, members, verify=self.verify)
        checkpoint.folder = folder or os.curdir
        return checkpoint


@contextmanager
def opened(f: PathOrFile, how: Callable[[Opener], Checkpoint] | None = None, **options: Any) -> Iterator[Checkpoint]:
    """The file `f`, or what `how` opens there. It starts over if `f` is replaced while it is being opened."""
    path = path_of(f)
    for attempts_left in reversed(range(_ATTEMPTS)):
        before = path and _version(path)
        with ExitStack() as files:
            opener = Opener(files, **options)
            try:
                checkpoint = opener.file(f) if how is None else how(opener)
            except (CorruptCheckpointError, FileNotFoundError):
                if attempts_left and path and _version(path) != before:
                    continue
                raise
            yield checkpoint
            return


def _version(path: str) -> object:
    try:
        if (found := fs.info(path)) is not None and not found.is_folder:
            return found
        return found, fs.for_each(fs.info, [fs.join(path, name) for name in WEIGHT_NAMES[:2]])
    except OSError:  # opening it will say why, unless that means waiting for a store all over again
        if not fs.is_local(path):
            raise
        return None
