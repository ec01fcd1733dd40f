"""A folder of weights, as `save_pretrained` writes it: one file or an index of shards, and configs."""

import errno
import re
from collections.abc import Iterator
from functools import cached_property, partial

from safeckpt.errors import CheckpointError, CorruptCheckpointError, Problem, some_of
from safeckpt.format import json_text
from safeckpt.format.header import SIGNED_BYTES, is_signed
from safeckpt.format.index import (
    ADAPTER_WEIGHTS,
    CONFIGS,
    INDEX_SUFFIX,
    SAVED_BESIDE,
    WEIGHT_NAMES,
    WEIGHTS,
    parse_index,
)
from safeckpt.format.manifest import SECOND_PLACE, STATE_FOLDER, checksum_of, missing_manifest
from safeckpt.layouts.base import Depth, Layout, Listing, Purpose, Scope, View
from safeckpt.layouts.files import weight_checks
from safeckpt.layouts.files.checks import file_problems, unchecked
from safeckpt.layouts.files.opener import Opener, Wanted, opened
from safeckpt.layouts.finding import check_latest
from safeckpt.layouts.other_tools import other_tool_in
from safeckpt.storage import fs
from safeckpt.tensorio.read.checkpoint import Checkpoint

_ANY_SHARD = re.compile(r".*-\d{5,}-of-\d{5,}\.\w+")
_ANY_WEIGHTS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", INDEX_SUFFIX)


def holds_weights(folder: str) -> bool:
    """Under a usual name, or as any adapter's."""
    return any(name in WEIGHT_NAMES or name.endswith(ADAPTER_WEIGHTS) for name in fs.files_in(folder))


class WeightsFolder(Layout):
    def __init__(self, listing: Listing) -> None:
        super().__init__(listing)
        self.usual_weights = next((fs.join(self.path, name) for name in WEIGHT_NAMES if name in listing.names), None)
        self.has_checkpoint_files = self.usual_weights is not None or STATE_FOLDER in listing.names

    def _weights(self) -> str:
        """The path of the weights, or of their index."""
        folder, names = self.path, self.listing.names
        if self.usual_weights is not None:
            return self.usual_weights
        shards = [name for name in names if _ANY_SHARD.fullmatch(name)]
        others = [name for name in names if name.endswith(_ANY_WEIGHTS) and name not in (*shards, "training_args.bin")]
        if len(others) == 1:
            return fs.join(folder, others[0])
        if others:
            raise CheckpointError(
                f"it holds several checkpoints: {some_of(others)}. Pass the path of one.", path=folder
            )
        if shards:
            reason = "it has shards but no index, so a save or a copy did not finish."
            raise CorruptCheckpointError(reason, path=folder, advice="Use an earlier checkpoint.")
        check_latest(self.listing)
        inner = [name for name in names if fs.is_folder(fs.join(folder, name))]
        hint = f". Pass one of its folders, if you meant that: {some_of(inner)}" if inner else ""
        raise FileNotFoundError(errno.ENOENT, f"There is no checkpoint in this folder{hint}", folder)

    def _whole_state(self) -> str | None:
        """That of a sentence-transformers model whose weights at the top are only an adapter."""
        inner = fs.join(self.path, SECOND_PLACE)
        if (
            SECOND_PLACE not in self.listing.names
            or self.usual_weights is None
            or not fs.is_file(note := fs.join(inner, SAVED_BESIDE))
        ):
            return None
        return fs.join(inner, WEIGHTS) if fs.read(note).decode() == checksum_of(fs.read(self.usual_weights)) else None

    def _has_our_weights(self) -> bool:
        if (path := self.usual_weights) is not None and path.endswith(INDEX_SUFFIX):
            return parse_index(path, fs.read(path)).digests is not None
        return path is not None and is_signed(fs.read(path, SIGNED_BYTES))

    def open(self, opener: Opener, wanted: Wanted | None, view: View) -> Checkpoint:
        checkpoint = opener.file(self._whole_state() or self._weights(), wanted)
        checkpoint.folder = self.path
        return checkpoint

    def problems(self, scope: Scope) -> Iterator[Problem]:
        read_values = scope.depth is Depth.BYTES
        if scope.purpose is Purpose.VERIFY:
            yield from self._problems_of_files([self._weights()], read_values)
            return
        if not self._holds_training_state:
            yield other_tool_in(self.path, self.listing.names) or missing_manifest(self.path).problem
        if self.usual_weights is not None:
            wants_finite = read_values and scope.purpose is Purpose.RESUME
            read = partial(weight_checks.nan_problems, entry="model") if wants_finite else None
            yield from file_problems(self.usual_weights, read_values=read_values, read=read)

    @property
    def is_resumable(self) -> bool:
        return self.is_finished or self._holds_training_state

    @cached_property
    def _holds_training_state(self) -> bool:
        """Whether `save` wrote a model and an optimizer here."""
        try:
            if not self._has_our_weights():
                return False
            with opened(self._weights()) as checkpoint:
                return checkpoint.structure.holds_optimizer_state(checkpoint.root)
        except CorruptCheckpointError:  # which the check of the file will find again
            return False

    def _problems_of_files(self, files: list[str], read_values: bool) -> Iterator[Problem]:
        for file in files:
            yield from file_problems(file, read_values=read_values)
        for path in filter(fs.is_file, (fs.join(self.path, name) for name in CONFIGS)):
            try:  # they have no checksums, but one that is cut short shows
                json_text.loads_file(fs.read(path))
            except ValueError as error:
                yield Problem("corrupt", path, f"this is not valid JSON ({error}).")
        if inner := [name for name in self.listing.names if name.startswith("checkpoint")]:
            yield unchecked(
                self.path, f"only its own weights were checked, not {some_of(inner, 2)}. For a run, use doctor."
            )

    def warnings(self, scope: Scope) -> Iterator[Problem]:
        with opened(self._weights()) as checkpoint:
            yield from weight_checks.warnings_of_state(checkpoint, self.path)
