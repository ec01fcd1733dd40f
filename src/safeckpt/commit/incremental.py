"""Giving a new checkpoint a file of an earlier one, by a hard link or by a copy on the server."""

import errno
from collections.abc import Callable, Container, Iterable
from functools import partial
from itertools import islice
from typing import NamedTuple

from safeckpt.errors import CorruptCheckpointError
from safeckpt.format.manifest import File, Manifest
from safeckpt.layouts.native import check_file, own_manifest
from safeckpt.runtime import progress
from safeckpt.runtime.log import logger
from safeckpt.runtime.workers import Workers
from safeckpt.storage import fs
from safeckpt.storage.common.interface import Fence

# A smaller file is written sooner than it is looked for.
SMALLEST_SHARED = 64 << 10
# One is nearly always enough. The second serves when pins or a best checkpoint have upset the alternation.
_MOST_DONORS = 2
_MOST_LOOKED_AT = 8
# What says something about one file, and nothing about the storage.
_OF_ONE_FILE = (errno.ENOENT, errno.ESTALE, errno.EMLINK)


class Donors(NamedTuple):
    """The checkpoints that a save may take files from."""

    paths: list[str]
    fallback: str | None = None
    """The one that a resume would take if the new one were damaged, so that those two must have nothing in common."""


def donors_among(earlier: Iterable[str], going: Container[str]) -> Donors:
    """`earlier` are newest first, and those `going` will be pruned or replaced by the save."""
    paths, fallback = list[str](), None
    for path in islice(earlier, _MOST_LOOKED_AT):
        if (manifest := own_manifest(path)) is None:
            continue
        if fallback is None and path not in going and not manifest.non_finite:
            fallback = path
        else:
            paths.append(path)
        if fallback is not None and len(paths) >= _MOST_DONORS:
            break
    return Donors(paths[:_MOST_DONORS], fallback)


def version_of(path: str, size: int) -> str:
    """For the manifest. It is empty for a file that is too small to share."""
    found = fs.storage_of(path).file_info(path) if size >= SMALLEST_SHARED else None
    return "" if found is None else found.version


class Sharing:
    """For the saves to one place, so that it remembers when that refuses."""

    def __init__(self) -> None:
        self._refusals = self._saves_to_skip = 0
        self._has_explained = False

    def is_worth_trying(self, folder: str) -> bool:
        """Ask once for each save."""
        if not fs.storage_of(folder).can_share:
            self._explain(folder, "it has neither hard links nor copies on the server")
            return False
        self._saves_to_skip -= 1
        return self._saves_to_skip < 0

    def begin(self, donors: Donors, staged: str, fence: Fence) -> None:
        self._donors = [(path, manifest) for path in donors.paths if (manifest := own_manifest(path)) is not None]
        self._fallback, self._staged, self._fence = donors.fallback, staged, fence

    def share(self, name: str, file: File, is_unchanged: Callable[[], bool] = lambda: True) -> bool:
        """Whether the new checkpoint now has `file`, intact. If not, the caller is to write it.

        `is_unchanged` says whether that is the file which the caller would write. It runs beside the read-back.
        """
        target = fs.join(self._staged, name)
        for path, manifest in self._donors if self._saves_to_skip < 0 else ():
            source, theirs = fs.join(path, name), manifest.files.get(name)
            if theirs is None or theirs != file or not theirs.version or self._is_fallbacks(source, name):
                continue
            if self._make(source, target, theirs.version):
                with Workers(fs.is_local(target)) as workers:
                    read_back = workers.submit(partial(self._is_intact, manifest, name, source))
                    if is_unchanged() and read_back.result():
                        return True
            if fs.exists(target):
                fs.remove(target, self._fence, may_return=True)
            break
        return False

    def _is_fallbacks(self, source: str, name: str) -> bool:
        return self._fallback is not None and fs.is_same_file(source, fs.join(self._fallback, name))

    def _make(self, source: str, target: str, version: str) -> bool:
        try:
            fs.share(source, target, version, self._fence)
        except OSError as error:
            if error.errno in _OF_ONE_FILE:
                logger.info("%s cannot be shared, so it is written in full: %s", source, error)
            else:  # which may pass, as when a store is throttling
                self._saves_to_skip, self._refusals = 2**self._refusals, self._refusals + 1
                self._explain(fs.parent(source), f"sharing its files was refused ({error})")
            return False
        self._refusals = 0
        return True

    def _is_intact(self, manifest: Manifest, name: str, source: str) -> bool:
        try:
            with progress.counted_by(None):
                if fs.is_local(source):
                    check_file(self._staged, manifest, name)
        except (CorruptCheckpointError, OSError) as error:
            cause = error.reason if isinstance(error, CorruptCheckpointError) else f"{error.strerror}."
            logger.warning(
                "%s: %s The new checkpoint gets a fresh copy. Run `safeckpt doctor` on the run.", source, cause
            )
            return False
        return True

    def _explain(self, folder: str, cause: str) -> None:
        if not self._has_explained:
            self._has_explained = True
            logger.warning("%s: %s, so incremental saves write everything.", folder, cause)
