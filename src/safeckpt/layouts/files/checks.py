"""Checking all that can be checked of any checkpoint, and going on past what is damaged. No torch but for pickles."""

from collections.abc import Callable
from dataclasses import dataclass, field

from safeckpt.errors import CorruptCheckpointError, UnsafePickleError, UnsupportedValueError
from safeckpt.format import json_text
from safeckpt.format.index import CONFIGS, parse_index
from safeckpt.format.limits import MAX_HEADER_BYTES
from safeckpt.layouts import framework
from safeckpt.layouts.opening import kind_of, open_checkpoint
from safeckpt.layouts.torch_save.archive import Archive
from safeckpt.storage import fs
from safeckpt.storage.locations import PathOrFile, open_source, path_of
from safeckpt.tensorio.read.checkpoint import Checkpoint


@dataclass(frozen=True)
class VerifyReport:
    problems: list[str] = field(default_factory=list)
    """A message for each damaged file or tensor."""
    unchecked: list[str] = field(default_factory=list)
    """What could not be checked, as in a file that has no checksums."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


class Checker:
    def __init__(self, *, thorough: bool = True) -> None:
        """Unless `thorough`, it reads headers only."""
        self._thorough = thorough
        self._seen: set[str] = set()
        self.problems: list[str] = []
        self.unchecked: list[str] = []

    def report(self) -> VerifyReport:
        return VerifyReport(sorted(set(self.problems)), list(dict.fromkeys(self.unchecked)))

    def note(self, damage: CorruptCheckpointError) -> None:
        self.problems.append(str(damage))

    def check(self, f: PathOrFile, read: Callable[[Checkpoint], None] | None = None) -> None:
        """One file, or an index with its shards. `read` takes the place of reading every byte."""
        try:
            with open_checkpoint(f, verify=self._thorough) as checkpoint:
                for part in (part for part in checkpoint.parts if part.unchecked):
                    self.unchecked.append(f"{part.name}: {part.unchecked}, so its values were not checked.")
                if read is not None:
                    read(checkpoint)
                elif self._thorough:
                    checkpoint.check(self.note)
        except CorruptCheckpointError as error:
            self.note(error)
            self._check_shards(f)
        except (UnsafePickleError, UnsupportedValueError) as error:
            self.unchecked.append(f"{str(error).partition('. ')[0]}. So only its CRCs, if it has any, were checked.")
            self._check_shards(f)

    def check_archive(self, path: str) -> None:
        """A pickle whose contents are of no interest, which spares importing torch."""
        try:
            with open_source(path) as source:
                archive = Archive(source) if kind_of(source) == "zip" else None
                if archive is not None and self._thorough:
                    archive.check()
        except CorruptCheckpointError as error:
            self.note(error)
            return
        except UnsafePickleError:
            archive = None
        if archive is None:  # which may be empty, or cut short
            self.check(path)
        elif archive.unchecked:
            self.unchecked.append(f"{path}: {archive.unchecked}, so its values were not checked.")

    def check_configs(self, folder: str) -> None:
        """They have no checksums, but one that is cut short shows."""
        for path in filter(fs.is_file, (fs.join(folder, name) for name in CONFIGS)):
            try:
                json_text.loads_file(fs.read(path))
            except ValueError as error:
                self.problems.append(f"{path}: this is not valid JSON ({error}).")

    def check_beside(self, folder: str) -> None:
        """What a stock checkpoint holds beside its entries."""
        for path in framework.engine_files(folder):
            if path.endswith((".pt", ".bin")):
                self.check_archive(path)
            else:
                self.unchecked.append(f"{path}: it is in FSDP's own format, which has no checksums.")
        try:
            if fs.exists(fs.join(folder, framework.TRAINER_STATE)):
                framework.trainer_state(folder)
        except CorruptCheckpointError as error:
            self.note(error)

    def _check_shards(self, f: PathOrFile) -> None:
        """Opening stops at the first one that it cannot open."""
        if (path := path_of(f)) is None or not fs.is_file(path):
            return
        try:
            with open_source(path) as source:
                content = source.read(0, source.extent(MAX_HEADER_BYTES)) if kind_of(source) == "index" else None
            shards = [] if content is None else parse_index(path, content).shards
        except (CorruptCheckpointError, UnsafePickleError):  # which opening it has reported
            return
        for shard in (fs.join(fs.parent(path), name) for name in shards):
            if fs.is_file(shard) and shard not in self._seen:
                self._seen.add(shard)
                self.check(shard)
