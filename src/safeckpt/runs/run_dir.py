"""A run's root: the checkpoints in it, and the steps by which they come and go. No torch.

A folder is hidden while it is being written or removed, so each `checkpoint-N` is whole.
"""

import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress

from safeckpt.commit import in_place
from safeckpt.errors import CheckpointError, CorruptCheckpointError
from safeckpt.format.index import WEIGHT_NAMES
from safeckpt.format.manifest import MANIFEST, STATE_FOLDER, Manifest
from safeckpt.layouts.framework import is_stock
from safeckpt.layouts.native import check_complete, current
from safeckpt.runs.base import WORKROOM, Folder, own_manifest
from safeckpt.runs.retention import Retention
from safeckpt.storage import fs
from safeckpt.storage.common import syscalls
from safeckpt.storage.local import temp_files

logger = logging.getLogger("safeckpt")

SET_ASIDE = "set-aside"

_HIDDEN = re.compile(r"\.safeckpt-(?P<stage>new|replaced|old)-(?P<step>[0-9]+)-[0-9a-f]{16}")


class RunFolder(Folder):
    def __init__(self, root: str, prefix: str = "checkpoint-", *, framework_folder: str | None = None) -> None:
        """`framework_folder` is given where a framework owns the root, and is where our own files may go.

        Its rules then hold: its own checkpoints count, and a checkpoint is removed with all that is in it.
        """
        self.root = root
        self.prefix = prefix
        self._visible = re.compile(rf"{prefix}(?P<step>0|[1-9][0-9]*)")
        self._padded = re.compile(rf"{prefix}(?P<step>[0-9]+)")
        self._of_framework = framework_folder is not None
        self._for_good: dict[int, tuple[Manifest, bool]] = {}
        self.workroom = root if framework_folder is None else fs.join(framework_folder, WORKROOM)

    def path(self, step: int) -> str:
        return fs.join(self.root, f"{self.prefix}{step}")

    def make(self) -> None:
        fs.make_folder(self.root, durable=True)
        super().make()

    def _matching(self, pattern: re.Pattern[str], folder: str = "") -> Iterator[tuple[re.Match[str], int, str]]:
        for match in filter(None, map(pattern.fullmatch, fs.names_in(folder or self.root))):
            yield match, int(match["step"]), fs.join(folder or self.root, match[0])

    def checkpoints(self, above: int = -1) -> dict[int, str]:
        """The folder of each step, sound or not, newest first."""
        found = {step: path for match, step, path in self._matching(_HIDDEN) if match["stage"] == "replaced"}
        found |= self._folders(leftovers=False, above=above)
        return {step: found[step] for step in sorted(found, reverse=True) if step > above}

    def _folders(self, *, leftovers: bool, above: int = -1) -> dict[int, str]:
        found = {
            step: path
            for _, step, path in sorted(self._matching(self._padded), key=lambda m: -len(m[2]))
            if step > above
        }
        verdicts = fs.for_each(in_place.is_leftover, list(found.values()))
        return {
            step: path for (step, path), verdict in zip(found.items(), verdicts, strict=True) if verdict == leftovers
        }

    def without_rename(self) -> "RunFolder":
        shadow = UnrenamedRunFolder(self.root)
        vars(shadow).update(vars(self))
        return shadow

    def unfinished(self) -> dict[int, str]:
        """The saves that are under way, or that a kill has cut off."""
        rooms = [self.root, fs.join(self.root, WORKROOM)]
        rooms += [fs.join(fs.parent(self.root), WORKROOM)] * (self.prefix == "checkpoint_")
        found = (each for room in rooms if fs.is_folder(room) for each in self._matching(_HIDDEN, room))
        marked = {step: path for step, path in self._folders(leftovers=True).items() if fs.exists(path)}
        return marked | {step: path for match, step, path in found if match["stage"] == "new"}

    @property
    def counts_steps(self) -> bool:
        """Accelerate's automatic names count saves."""
        return self.prefix.startswith(("checkpoint-", "step"))

    def manifest_of(self, step: int) -> Manifest | None:
        return own_manifest(self.path(step), step)

    def clear_the_way(self, step: int, went_back_to: int | None) -> None:
        back = went_back_to
        later = {
            other: path
            for other, path in self.checkpoints(above=step if back is None else back).items()
            if not (other == step and _is_mere_company(path))
        }
        if later and (back is None or step < back):
            raise CheckpointError(
                f"Cannot save step {step}: {later[max(later)]} is further on. Call resume() before "
                "training, or resume(step=...) to go back, or give a new run another root."
            )
        for other, path in later.items():
            place = self.set_aside(other, path)
            logger.warning("The run went on from step %d, so %s is now %s.", back, path, place)

    def publish(self, staged: str, step: int) -> None:
        final = self.path(step)
        if _is_mere_company(final) and set(fs.listdir(final)).isdisjoint(fs.listdir(staged)):
            for name in fs.listdir(final):
                os.rename(fs.join(final, name), fs.join(staged, name))
            os.rmdir(final)
        if fs.exists(final) and own_manifest(final, step) is None:
            logger.warning("%s is not a checkpoint of this run, and is now %s.", final, self.set_aside(step))
        if not fs.exists(final):
            os.rename(staged, final)
        elif not syscalls.exchange(staged, final):
            # Until the second rename, `checkpoints` finds the old one under its hidden name.
            os.rename(final, fs.join(self.root, os.path.basename(self.hidden_path("replaced", step))))
            os.rename(staged, final)
        self._sync_move(self.root)

    def set_aside(self, step: int, path: str | None = None) -> str:
        """Move a folder to where neither a resume nor retention looks, and return its new path."""
        path, shelf = path or self.path(step), fs.join(self.workroom, SET_ASIDE)
        fs.make_folder(shelf, durable=True)
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        places = (fs.join(shelf, f"{self.prefix}{step}{suffix}") for suffix in suffixes)
        place = next(itertools.filterfalse(fs.exists, places))
        self._move(path, place)
        return place

    def _move(self, path: str, place: str) -> None:
        os.rename(path, place)
        fs.sync_folder(fs.parent(place))
        fs.sync_folder(self.root)

    def retire(self, retention: Retention) -> None:
        if retention.keeps_all:
            return
        found = {step: path for _, step, path in self._matching(self._visible)}
        steps = {path: step for step, path in found.items() if step not in self._for_good}
        looked = fs.for_each(lambda path: self._look_at(path, steps[path]), list(steps))
        judged = [*filter(None, looked), *(each for step, each in self._for_good.items() if step in found)]
        if not self.renames and retention.keep_every:  # or each save would ask the store about all of them
            self._for_good = {m.step: (m, True) for m, whole in judged if whole and not m.step % retention.keep_every}
        ours = [manifest for manifest, _ in judged]
        # One that has lost a file must not stand in for a whole one.
        whole = [manifest for manifest, is_whole in judged if is_whole]
        kept = retention.kept(ours) | retention.kept(whole)
        doomed = [manifest for manifest in ours if manifest.step not in kept]
        for manifest in doomed:
            logger.info("Removing %s.", self.path(manifest.step))
        self._remove(doomed)

    def _look_at(self, path: str, step: int) -> tuple[Manifest, bool] | None:
        """Its manifest, and whether it is whole. None for what retention must leave alone."""
        try:
            manifest = own_manifest(path, step) or (_stand_in(path, step) if self._of_framework else None)
            return None if manifest is None else (manifest, _is_complete(path, manifest))
        except PermissionError as error:  # as when a bucket's rule has archived it
            logger.info("%s is kept, since it cannot be read: %s", path, error)
            return None

    def _remove(self, doomed: list[Manifest]) -> None:
        hidden = False
        for manifest in doomed:
            path = self.path(manifest.step)
            if not self._of_framework and _strangers(path, manifest):
                _remove_own_files(path, manifest)
            else:
                os.rename(path, self.hidden_path("old", manifest.step))
                hidden = True
        if hidden:
            self._sync_move(self.root)

    def sweep(self) -> None:
        temp_files.sweep(self.workroom)
        for path in self._folders(leftovers=True).values():  # a store's run may have been copied here
            in_place.settle(path)
        hidden = [found for folder in {self.root, self.workroom} for found in self._matching(_HIDDEN, folder)]
        for match, step, path in hidden:
            if match["stage"] == "replaced" and not fs.exists(self.path(step)):
                os.rename(path, self.path(step))
        for match, step, path in hidden:
            try:
                if fs.exists(path) and (match["stage"] == "old" or self._hand_on_strangers(path, step)):
                    shutil.rmtree(path)
            except OSError as error:  # no reason to stop training, and the next sweep tries again
                logger.warning("Could not remove %s: %s", path, error)

    def _hand_on_strangers(self, path: str, step: int) -> bool:
        """Move what others put in a replaced folder to its successor. False if the folder had to be kept."""
        manifest = own_manifest(path, step)
        moves = {name: fs.join(self.path(step), name) for name in (_strangers(path, manifest) if manifest else ())}
        if any(fs.exists(new) or not fs.is_folder(fs.parent(new)) for new in moves.values()):
            logger.warning("A replaced checkpoint holds other files, and is kept as %s.", self.set_aside(step, path))
            return False
        for name, new in moves.items():
            os.rename(fs.join(path, name), new)
        return True


class UnrenamedRunFolder(RunFolder):
    """In a store, or on a mount of one: each checkpoint is written where it is to stay."""

    renames = False
    _touched: set[str] | None = None
    """The folders that may have a mark. None until all have been looked at."""

    def stage(self, step: int) -> str:
        self._touch(path := self.path(step))
        self._for_good.pop(step, None)
        in_place.settle(path)
        is_ours = own_manifest(path, step) is not None
        if not is_ours and fs.exists(path) and not _is_mere_company(path):
            logger.warning("%s is not a checkpoint of this run, and is now %s.", path, self.set_aside(step))
        return in_place.begin(path, beside_what_is_there=is_ours or bool(fs.files_in(path)))

    def publish(self, staged: str, step: int) -> None:
        in_place.settle(self.path(step))

    def _move(self, path: str, place: str) -> None:
        self._touch(path)
        in_place.settle(path)
        for name in sorted(fs.files_in(path), key=MANIFEST.__eq__):
            fs.copy(fs.join(path, name), fs.join(place, name))
        in_place.remove(path, ())

    def _remove(self, doomed: list[Manifest]) -> None:
        for manifest in doomed:
            self._touch(path := self.path(manifest.step))
            in_place.remove(path, () if self._of_framework else set(fs.files_in(path)) - {MANIFEST, *manifest.files})

    def _touch(self, path: str) -> None:
        self.check_still_held()
        if self._touched is not None:
            self._touched.add(path)

    def sweep(self) -> None:
        self.check_still_held()
        paths = [path for _, _, path in self._matching(self._visible)] if self._touched is None else [*self._touched]
        fs.for_each(in_place.settle, paths)
        self._touched = set()
        if fs.is_local(self.root):  # where a kill can leave an empty folder, or a trial
            temp_files.sweep(self.workroom)
            trials = [path for match, _, path in self._matching(_HIDDEN, self.workroom) if match["stage"] == "old"]
            for path in (*trials, *(path for path in paths if fs.is_folder(path) and not fs.files_in(path))):
                shutil.rmtree(path, ignore_errors=True)


def _is_mere_company(path: str) -> bool:
    """Whether a folder holds no part of a checkpoint, only what was put there to go with one, such as a tokenizer."""
    is_folder = fs.is_folder(path) and not fs.is_link(path)
    return is_folder and {MANIFEST, STATE_FOLDER, *WEIGHT_NAMES}.isdisjoint(fs.listdir(path))


def _stand_in(path: str, step: int) -> Manifest | None:
    """What retention is to know of a framework's own checkpoint."""
    return Manifest(step, 0, "", {}, [], {}, {}) if is_stock(path) and not fs.is_link(path) else None


def _is_complete(path: str, manifest: Manifest) -> bool:
    try:
        check_complete(current(path), manifest)
    except CorruptCheckpointError:
        return False
    return True


def _strangers(path: str, manifest: Manifest) -> list[str]:
    """The files and folders in a checkpoint that its manifest does not account for."""
    own = {os.path.normpath(name) for name in (MANIFEST, *manifest.files, *manifest.folders)}
    folders = [name for name in ("", *manifest.folders) if fs.is_folder(fs.join(path, name))]
    links = [name for name in folders if name and fs.is_link(fs.join(path, name))]
    held = (fs.join(name, inner) for name in folders for inner in fs.listdir(fs.join(path, name)))
    # NFS renames a removed file that someone has open, and removes it later.
    return links + [n for n in held if os.path.normpath(n) not in own and not os.path.basename(n).startswith(".nfs")]


def _remove_own_files(path: str, manifest: Manifest) -> None:
    os.unlink(fs.join(path, MANIFEST))
    fs.sync_folder(path)
    for name in manifest.files:
        if not fs.is_link(fs.join(path, fs.parent(name)).rstrip(os.sep)):
            with suppress(FileNotFoundError):
                os.unlink(fs.join(path, name))
    for name in manifest.folders:
        inner = fs.join(path, name)
        if fs.is_folder(inner) and not fs.is_link(inner) and not fs.listdir(inner):
            os.rmdir(inner)
