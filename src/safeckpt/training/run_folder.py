"""A run's root: the checkpoints in it, and the steps by which they come and go. No torch.

Only the holder of the run's lock changes anything. A folder is hidden while it is being written or
removed, so each `checkpoint-N` is whole.
"""

import itertools
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import suppress

from safeckpt.engine.training_folder import check_complete, read_manifest
from safeckpt.errors import CheckpointError, CorruptCheckpointError
from safeckpt.format.index import WEIGHT_NAMES
from safeckpt.format.manifest import MANIFEST, STATE_FOLDER, Manifest
from safeckpt.storage import syscalls
from safeckpt.storage.publish import make_folder
from safeckpt.training.retention import Retention

logger = logging.getLogger("safeckpt")

SET_ASIDE = "set-aside"

_VISIBLE = re.compile(r"checkpoint-(?P<step>0|[1-9][0-9]*)")
_HIDDEN = re.compile(r"\.safeckpt-(?P<stage>new|replaced|old)-(?P<step>[0-9]+)-[0-9a-f]{16}")


class RunFolder:
    def __init__(self, root: str) -> None:
        self.root = root

    def path(self, step: int) -> str:
        return os.path.join(self.root, f"checkpoint-{step}")

    def hidden_path(self, stage: str, step: int) -> str:
        return os.path.join(self.root, f".safeckpt-{stage}-{step}-{secrets.token_hex(8)}")

    def _matching(self, pattern: re.Pattern[str]) -> Iterator[tuple[re.Match[str], int, str]]:
        for match in filter(None, map(pattern.fullmatch, os.listdir(self.root))):
            yield match, int(match["step"]), os.path.join(self.root, match[0])

    def checkpoints(self) -> dict[int, str]:
        """The folder of each step, sound or not, newest first."""
        found = {step: path for match, step, path in self._matching(_HIDDEN) if match["stage"] == "replaced"}
        found |= {step: path for _, step, path in self._matching(_VISIBLE)}
        return dict(sorted(found.items(), reverse=True))

    def manifest_of(self, step: int) -> Manifest | None:
        return _own_manifest(self.path(step), step)

    def publish(self, staged: str, step: int) -> None:
        """Give a whole and synced folder its name."""
        final = self.path(step)
        if is_mere_company(final) and set(os.listdir(final)).isdisjoint(os.listdir(staged)):
            for name in os.listdir(final):
                os.rename(os.path.join(final, name), os.path.join(staged, name))
            os.rmdir(final)
        if os.path.lexists(final) and _own_manifest(final, step) is None:
            logger.warning("%s is not a checkpoint of this run, and is now %s.", final, self.set_aside(step))
        if not os.path.lexists(final):
            os.rename(staged, final)
        elif not syscalls.exchange(staged, final):
            # Until the second rename, `checkpoints` finds the old one under its hidden name.
            os.rename(final, self.hidden_path("replaced", step))
            os.rename(staged, final)
        syscalls.sync_folder(self.root)

    def set_aside(self, step: int, path: str | None = None) -> str:
        """Move a folder to where neither a resume nor retention looks, and return its new path."""
        path, shelf = path or self.path(step), os.path.join(self.root, SET_ASIDE)
        make_folder(shelf, durable=True)
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        places = (os.path.join(shelf, f"checkpoint-{step}{suffix}") for suffix in suffixes)
        place = next(itertools.filterfalse(os.path.lexists, places))
        os.rename(path, place)
        syscalls.sync_folder(shelf)
        syscalls.sync_folder(self.root)
        return place

    def retire(self, retention: Retention) -> None:
        """Hide what `retention` does not keep, for `sweep` to remove."""
        if retention.keeps_all:
            return
        ours = [m for _, step, path in self._matching(_VISIBLE) if (m := _own_manifest(path, step)) is not None]
        # One that has lost a file must not stand in for a whole one.
        whole = [manifest for manifest in ours if _is_complete(self.path(manifest.step), manifest)]
        kept = retention.kept(ours) | retention.kept(whole)
        hidden = False
        for manifest in (manifest for manifest in ours if manifest.step not in kept):
            path = self.path(manifest.step)
            logger.info("Removing %s.", path)
            if _strangers(path, manifest):
                _remove_own_files(path, manifest)
            else:
                os.rename(path, self.hidden_path("old", manifest.step))
                hidden = True
        if hidden:
            syscalls.sync_folder(self.root)

    def sweep(self) -> None:
        """Finish with every hidden folder. No save may be in flight."""
        hidden = list(self._matching(_HIDDEN))
        for match, step, path in hidden:
            if match["stage"] == "replaced" and not os.path.lexists(self.path(step)):
                os.rename(path, self.path(step))
        for _, step, path in hidden:
            try:
                if os.path.lexists(path) and self._hand_on_strangers(path, step):
                    shutil.rmtree(path)
            except OSError as error:  # no reason to stop training, and the next sweep tries again
                logger.warning("Could not remove %s: %s", path, error)

    def _hand_on_strangers(self, path: str, step: int) -> bool:
        """Move what others put in a replaced folder to its successor. False if the folder had to be kept."""
        manifest = _own_manifest(path, step)
        moves = {name: os.path.join(self.path(step), name) for name in (_strangers(path, manifest) if manifest else ())}
        if any(os.path.lexists(new) or not os.path.isdir(os.path.dirname(new)) for new in moves.values()):
            logger.warning("A replaced checkpoint holds other files, and is kept as %s.", self.set_aside(step, path))
            return False
        for name, new in moves.items():
            os.rename(os.path.join(path, name), new)
        return True


def is_mere_company(path: str) -> bool:
    """Whether a folder holds no part of a checkpoint, only what was put there to go with one, such as a tokenizer."""
    is_folder = os.path.isdir(path) and not os.path.islink(path)
    return is_folder and {MANIFEST, STATE_FOLDER, *WEIGHT_NAMES}.isdisjoint(os.listdir(path))


def _own_manifest(path: str, step: int) -> Manifest | None:
    """None for anything that this version cannot show to be a checkpoint of this step, written here."""
    try:
        manifest = None if os.path.islink(path) else read_manifest(path)
    except CheckpointError:
        return None
    return manifest if manifest is not None and manifest.step == step else None


def _is_complete(path: str, manifest: Manifest) -> bool:
    try:
        check_complete(path, manifest)
    except CorruptCheckpointError:
        return False
    return True


def _strangers(path: str, manifest: Manifest) -> list[str]:
    """The files and folders in a checkpoint that its manifest does not account for."""
    own = {os.path.normpath(name) for name in (MANIFEST, *manifest.files, *manifest.folders)}
    folders = [name for name in ("", *manifest.folders) if os.path.isdir(os.path.join(path, name))]
    links = [name for name in folders if name and os.path.islink(os.path.join(path, name))]
    held = (os.path.join(name, inner) for name in folders for inner in os.listdir(os.path.join(path, name)))
    # NFS renames a removed file that someone has open, and removes it later.
    return links + [n for n in held if os.path.normpath(n) not in own and not os.path.basename(n).startswith(".nfs")]


def _remove_own_files(path: str, manifest: Manifest) -> None:
    os.unlink(os.path.join(path, MANIFEST))
    syscalls.sync_folder(path)
    for name in manifest.files:
        if not os.path.islink(os.path.join(path, os.path.dirname(name)).rstrip(os.sep)):
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(path, name))
    for name in manifest.folders:
        inner = os.path.join(path, name)
        if os.path.isdir(inner) and not os.path.islink(inner) and not os.listdir(inner):
            os.rmdir(inner)
