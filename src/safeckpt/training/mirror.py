"""A second home for a run's checkpoints: copied to in the background, and fetched from by a machine that lacks them."""

import atexit
import logging
import os
import threading
from contextlib import ExitStack

from safeckpt.core.internals import processes
from safeckpt.errors import CheckpointError, CorruptCheckpointError
from safeckpt.layouts.check import evident_fault
from safeckpt.layouts.faults import reason_of
from safeckpt.layouts.framework import TRAINER_STATE, is_stock, trainer_state
from safeckpt.layouts.native import check_file, current, damage_in, has_manifest, read_manifest
from safeckpt.runs.base import Folder
from safeckpt.runs.named_dir import SingleFolder
from safeckpt.runs.retention import Retention
from safeckpt.runs.run_dir import RunFolder
from safeckpt.runs.selection import none_usable, root_path, thorough_fault
from safeckpt.storage import fs
from safeckpt.storage.common import syscalls
from safeckpt.storage.locations import PathOrFile, StorageOptions, resolve
from safeckpt.tensorio.write import background

logger = logging.getLogger("safeckpt")

USE_A_MIRROR = "A checkpoint in the adapter's mirror= is fetched into the local one."


def _copy(source: str, target: Folder, step: int, *, check: bool) -> None:
    """Through the target's own commit, so that it is there whole or not at all."""
    manifest, staged = read_manifest(source := current(source)), target.stage(step)
    try:
        for name in manifest.files:
            if name in manifest.needed or fs.is_file(fs.join(source, name)):
                fs.copy(fs.join(source, name), fs.join(staged, name))
        for name in manifest.needed if check else ():
            check_file(staged, manifest, name)
        target.commit(staged, step, manifest)
    except CorruptCheckpointError as error:
        raise CorruptCheckpointError(str(error).replace(staged, source)) from None
    finally:
        target.sweep()


def _lacking(best: int | None, step: int, local: Folder, remote: Folder) -> list[int]:
    """The best checkpoint, if its own copy has failed."""
    if best is None or best >= step or remote.manifest_of(best) is not None:
        return []
    return [best] if local.manifest_of(best) is not None and not thorough_fault(local.path(best), best) else []


class Mirror:
    """Only one process of a job sends."""

    def __init__(self, root: PathOrFile, storage_options: StorageOptions) -> None:
        self.root = fs.absolute(root_path(resolve(root, storage_options)))
        self._held = ExitStack()
        self._run: Folder | None = None
        self._copying: threading.Thread | None = None
        self._failure: Exception | None = None
        self._went_back_to: int | None = None
        self._named: dict[str, str] = {}
        self.fetched: str | None = None
        """The newest checkpoint, if it has been fetched and no run has begun since."""
        processes.before_thread_pools_end(self._at_exit)

    def _counterpart(self, local: Folder) -> Folder:
        if fs.real(self.root) in (fs.real(local.root), fs.real(fs.parent(local.root))):
            raise CheckpointError(f"the mirror must be another place than {local.root}.", path=self.root)
        if isinstance(local, RunFolder):
            return RunFolder(self.root, local.prefix, framework_folder=self.root)
        name = os.path.basename(local.root)
        if (other := self._named.setdefault(name, local.root)) != local.root:
            raise CheckpointError(f"{other} and {local.root} would both be {name!r} in the mirror. Name them apart.")
        return SingleFolder(fs.join(self.root, name))

    def check_named(self, local: Folder, *, has_loaded: bool) -> None:
        """Before a save. A run that has started afresh must not replace what another has left."""
        is_new_to_us = os.path.basename(local.root) not in self._named
        there = self._counterpart(local).root
        if is_new_to_us and not has_loaded and not has_manifest(local.root) and has_manifest(there):
            del self._named[os.path.basename(local.root)]
            raise CheckpointError(
                f"{there} exists, and this run has loaded nothing. Call load_state to go on from the mirror, or give a "
                "new run another."
            )

    def open(self, local: Folder) -> Folder:
        """So that a mirror which is in use, or cannot be written, shows before any training is at stake."""
        if self._run is None:
            self._run = self._counterpart(local).taken(self._held)
        return self._run

    def catch_up(self, local: Folder, step: int, retention: Retention) -> None:
        """When a run goes on from `step`, whose copy may have failed or been cut off."""
        if self.open(local).manifest_of(step) is None and local.manifest_of(step) is not None:
            self.send(local, step, retention, step)

    def send(self, local: Folder, step: int, retention: Retention, went_back_to: int | None) -> None:
        """A failure does not stop training. It is logged, and raised by `wait` unless a later copy succeeds."""
        self._went_back_to = self._went_back_to if went_back_to is None else went_back_to

        def copy() -> None:
            try:
                self._send(local, step, retention)
                self._failure = None
            except Exception as error:
                logger.error("%s was not copied to the mirror: %s", local.path(step), error)
                self._failure = error

        self._copying = threading.Thread(target=copy, name="safeckpt-mirror")
        try:
            self._copying.start()
        except RuntimeError:  # the interpreter is exiting
            copy()

    def _send(self, local: Folder, step: int, retention: Retention) -> None:
        with ExitStack() as held:
            remote = self.open(local) if isinstance(local, RunFolder) else self._counterpart(local).taken(held)
            remote.clear_the_way(step, step if self._went_back_to is None else min(step, self._went_back_to))
            self._went_back_to = None
            for each in (*_lacking(retention.pinned, step, local, remote), step):
                # Or a damaged one could take the place of the mirror's last sound one.
                if damage := damage_in(current(local.path(each)), configs=False):
                    raise CorruptCheckpointError(damage[0])
                _copy(local.path(each), remote, each, check=False)
            remote.retire(retention)
            remote.sweep()
        logger.info("Copied %s to %s.", local.path(step), remote.path(step))

    def wait_for_copy(self) -> None:
        if self._copying is not None and self._copying.is_alive():
            logger.info("Waiting for the copy to %s to finish.", self.root)
            self._copying.join()

    def wait(self) -> None:
        self.wait_for_copy()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def close(self) -> None:
        self.wait_for_copy()
        self._run = None
        self._held.close()

    def _at_exit(self) -> None:
        background.wait_until_idle()
        self.close()
        if self._failure is not None:
            logger.error("The last checkpoint is not in %s, so this process ends with status 1.", self.root)
            atexit.register(syscalls.force_exit_status, 1)

    def fetch_newest(self, local: RunFolder) -> None:
        """Unless the local folder has as new a one. A Trainer's best comes too."""
        remote = self._counterpart(local)
        assert isinstance(remote, RunFolder)
        here, faults = local.checkpoints(), dict[int, str]()
        there = remote.checkpoints()
        for step in sorted({*here, *there}, reverse=True) if there else ():
            if step in here and thorough_fault(here[step], step) is None:
                break
            if step in there:
                if (fault := self._fetch(there[step], local, step)) is None:
                    self.fetched = local.path(step)
                    break
                logger.warning("%s It is passed over.", fault)
                faults[step] = fault
        else:
            if faults:
                raise none_usable(self.root, faults, by_hand="its path")
            return
        has_state = fs.is_file(fs.join(local.path(step), TRAINER_STATE))
        best = trainer_state(local.path(step)).get("best_global_step") if has_state else None
        if best in there and best not in local.checkpoints() and (fault := self._fetch(there[best], local, best)):
            logger.warning("The best checkpoint cannot be fetched. %s", fault)

    def fetch_named(self, path: str) -> None:
        """Unless the one here is whole and as new, or is another tool's."""
        local = SingleFolder(path)
        source = self._counterpart(local)
        here, there = local.manifest_of(0), source.manifest_of(0)
        if there is None or (fs.is_folder(path) and is_stock(path)):
            return
        is_outdated = here is None or here.time < there.time or thorough_fault(path, None)
        if is_outdated and (fault := self._fetch(source.root, local, None)):
            raise CorruptCheckpointError(fault)

    def _fetch(self, source: str, local: Folder, step: int | None) -> str | None:
        """Why it is of no use, if it is not."""
        if fault := evident_fault(current(source), step):
            return fault
        logger.warning("Fetching %s.", source)
        with ExitStack() as held:
            try:
                _copy(source, local.taken(held), step or 0, check=True)
            except CorruptCheckpointError as error:
                return reason_of(error)
        return None
