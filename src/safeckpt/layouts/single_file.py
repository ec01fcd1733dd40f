"""One file, or an index with its shards. `files.opener` tells their formats apart by content."""

from collections.abc import Iterator

from safeckpt.errors import Problem
from safeckpt.format.manifest import missing_manifest
from safeckpt.layouts.base import Depth, Layout, Listing, Purpose, Scope, View
from safeckpt.layouts.files.checks import file_problems
from safeckpt.layouts.files.opener import Opener, Wanted
from safeckpt.storage.locations import PathOrFile, path_of
from safeckpt.tensorio.read.checkpoint import Checkpoint


class SingleFile(Layout):
    def __init__(self, f: PathOrFile) -> None:
        super().__init__(Listing(path_of(f) or ""))
        self._file = f

    def open(self, opener: Opener, wanted: Wanted | None, view: View) -> Checkpoint:
        return opener.file(self._file, wanted)

    def problems(self, scope: Scope) -> Iterator[Problem]:
        if scope.purpose is Purpose.VERIFY:
            yield from file_problems(self._file, read_values=scope.depth is Depth.BYTES)
        else:
            raise missing_manifest(self.path)
