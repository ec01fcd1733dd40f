"""A second home for a run's checkpoints: copied to in the background, and fetched from by a machine that lacks them."""

import atexit
import os
import threading
from contextlib import ExitStack
from dataclasses import replace

from safeckpt.commit.folders import is_pinned
from safeckpt.commit.incremental import Sharing, version_of
from safeckpt.commit.protocol import Staged, commit
from safeckpt.core.internals import processes
from safeckpt.errors import CheckpointError, CorruptCheckpointError, LockLostError, Problem
from safeckpt.format.manifest import MANIFEST, Manifest, missing_manifest
from safeckpt.layouts.base import Depth, Purpose, Scope
from safeckpt.layouts.check import first_problem, require_valid
from safeckpt.layouts.detect import detect
from safeckpt.layouts.native import check_file, own_manifest
from safeckpt.layouts.trainer import best_step
from safeckpt.runs.base import SaveDir
from safeckpt.runs.named_dir import NamedDir
from safeckpt.runs.pins import pin
from safeckpt.runs.retention import Retention
from safeckpt.runs.run_dir import RunDir
from safeckpt.runs.selection import probe_files, select
from safeckpt.runs.strays import warn_of_strays
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common import syscalls
from safeckpt.storage.locations import PathOrFile, StorageOptions, folder_path
from safeckpt.storage.lock import blaming_a_lost_lock
from safeckpt.tensorio.write import background

USE_A_MIRROR = "A checkpoint in the adapter's mirror= is fetched into the local one."


def _copy(
    source: str, target: SaveDir, step: int, *, check: bool, sharing: tuple[Sharing, Retention] | None = None
) -> None:
    """Through the target's own commit, so that it is there whole or not at all."""
    if (manifest := (layout := detect(source)).manifest) is None:
        raise missing_manifest(source)
    source, staged, fence = layout.folder, target.committer.begin(step), target.committer.fence
    files, needed = dict(manifest.files), set(manifest.needed)
    try:
        shares = None
        if sharing and any(file.version for file in files.values()) and sharing[0].is_worth_trying(staged):
            (shares := sharing[0]).begin(target.donors_for(manifest, sharing[1]), staged, fence)
        for name, file in manifest.files.items():
            is_shared = shares is not None and shares.share(name, file)
            if not is_shared and (name in needed or fs.is_file(fs.join(source, name))):
                fs.copy(fs.join(source, name), fs.join(staged, name), fence)
            if file.version:
                files[name] = replace(file, version=version_of(fs.join(staged, name), file.size))
        for name in manifest.needed if check else ():
            check_file(staged, manifest, name)
        commit(target.committer, Staged.of(staged, replace(manifest, files=files)))
    except CorruptCheckpointError as error:  # the copy is about to go, and the damage is the source's
        path = fs.join(source, fs.relative(error.path or staged, staged))
        raise error.problem._replace(path=str(path)).error() from None
    finally:
        target.clean_up()


def _lacking(best: int | None, step: int, local: SaveDir, remote: SaveDir) -> list[int]:
    """The best checkpoint, if its own copy has failed."""
    if best is None or best >= step or remote.manifest_of(best) is not None:
        return []
    return [best] if local.manifest_of(best) is not None and not probe_files(best, local.path(best)) else []


def _for(path: str, depth: Depth) -> Depth:
    """Only a manifest tells of NaN without a look at the values."""
    return depth if fs.is_file(fs.join(path, MANIFEST)) else Depth.BYTES


def _newest_manifest(folder: SaveDir) -> Manifest | None:
    return next(filter(None, (own_manifest(path, step) for step, path in folder.checkpoints())), None)


def _quarantine_given_up(local: RunDir, remote: RunDir) -> None:
    """Those that this node kept while the job rolled back on another, and that would outrank the mirror's."""
    if (newest := _newest_manifest(remote)) is None:
        return
    for step, path in local.checkpoints(above=newest.step - 1):
        if (manifest := own_manifest(path, step)) is not None and manifest.serial < newest.serial:
            with local.locked():
                place = local.committer.quarantine(step, path)
            logger.warning(
                "The run has rolled back on another node since %s, which was quarantined in %s.", path, place
            )


def _is_outdated(here: Manifest, there: Manifest) -> bool:
    """Of two that have one count, ours never reached the mirror, and the other came after it. 0.1.0 did not count."""
    return here != there and (
        here.serial <= there.serial if there.serial else not here.serial and here.time < there.time
    )


def mirror_at(root: PathOrFile | None, storage_options: StorageOptions) -> "Mirror | None":
    return None if root is None else Mirror(fs.absolute(folder_path(root, storage_options)))


class Mirror:
    """Only one process of a job sends."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._held = ExitStack()
        self._run: SaveDir | None = None
        self._copied: threading.Event | None = None
        """Not the thread, which Python takes for ended once Ctrl-C has interrupted a wait for it."""
        self._failure: Exception | None = None
        self._rollback_step: int | None = None
        self._named: dict[str, str] = {}
        self._serials: dict[str, int] = {}
        self._pinned: set[str] = set()
        self._sharing = Sharing()
        self.fetched: str | None = None
        """The newest checkpoint, if it has been fetched and no run has begun since."""
        processes.before_thread_pools_end(self._at_exit)

    def _counterpart(self, local: SaveDir) -> SaveDir:
        if fs.real(self.root) in (fs.real(local.root), fs.real(fs.parent(local.root))):
            raise CheckpointError(f"the mirror must be another place than {local.root}.", path=self.root)
        if isinstance(local, RunDir):
            return local.like_this(self.root)
        name = os.path.basename(local.root)
        if (other := self._named.setdefault(name, local.root)) != local.root:
            raise CheckpointError(f"{other} and {local.root} would both be {name!r} in the mirror. Name them apart.")
        return NamedDir(fs.join(self.root, name))

    def check_named(self, local: SaveDir, *, has_loaded: bool) -> None:
        """Before a save. A run that has started from scratch must not replace what another has left."""
        is_new_to_us = os.path.basename(local.root) not in self._named
        there = self._counterpart(local).root
        if is_new_to_us and not has_loaded and not detect(local.root).has_manifest and detect(there).has_manifest:
            del self._named[os.path.basename(local.root)]
            raise CheckpointError(
                f"{there} exists, and this run has loaded nothing. Call load_state to go on from the mirror, or give a "
                "new run another."
            )
        if local.root not in self._serials:
            self._serials[local.root] = manifest.serial if (manifest := own_manifest(there)) else 0

    def serial_of(self, local: SaveDir) -> int:
        """For the next save's manifest. For a named folder, what its copy had when this run first came to it."""
        return self._serials.get(local.root, 0)

    def refuse_unfetched(self, local: RunDir) -> None:
        """For a run that has not resumed, whose saves would push out what another node has left."""
        here = dict(local.checkpoints())
        if there := [path for step, path in self._counterpart(local).checkpoints()[:1] if step not in here]:
            raise CheckpointError(
                f"{there[0]} exists, and resume() was not called. Call it before training, or give a new run another "
                "mirror."
            )

    def open(self, local: SaveDir) -> SaveDir:
        """So that a mirror which is in use, or cannot be written, shows before any training is at stake."""
        if self._run is None:
            self._held.enter_context((remote := self._counterpart(local)).locked())
            self._run = remote
        return self._run

    def catch_up(self, local: SaveDir, step: int, retention: Retention) -> None:
        """When a run goes on from `step`, whose copy may have failed or been cut off."""
        if self.open(local).manifest_of(step) is None and local.manifest_of(step) is not None:
            self.send(local, step, retention)

    def before_save(self, local: SaveDir, rollback_step: int | None) -> None:
        """What a run gives up goes from the mirror first, or a restart would fetch it. The count tells other nodes."""
        if not isinstance(local, RunDir) or (rollback_step is None and local.root in self._serials):
            return
        self._rollback_step = self._rollback_step if rollback_step is None else rollback_step
        try:
            newest = filter(None, map(_newest_manifest, (local, self._counterpart(local))))
            self._serials[local.root] = max([self.serial_of(local), *(manifest.serial for manifest in newest)])
            if rollback_step is not None and self.open(local).quarantine_later(rollback_step, rollback_step):
                self._serials[local.root] += 1
        except (OSError, CheckpointError) as error:  # the next copy tries again
            logger.warning("Could not look for checkpoints in the mirror that this run replaces: %s", error)

    def send(self, local: SaveDir, step: int, retention: Retention) -> None:
        """A failure does not stop training. It is logged, and raised by `wait` unless a later copy succeeds."""
        if isinstance(self._failure, LockLostError):  # the job has been started again elsewhere
            failure, self._failure = self._failure, None
            raise failure

        copied = threading.Event()

        def copy() -> None:
            try:
                self._send(local, step, retention)
                self._failure = None
            except Exception as error:
                logger.error("%s was not copied to the mirror: %s", local.path(step), error)
                self._failure = error
            finally:
                copied.set()

        try:
            threading.Thread(target=copy, name="safeckpt-mirror").start()
        except RuntimeError:  # the interpreter is exiting
            copy()
        self._copied = copied

    def _send(self, local: SaveDir, step: int, retention: Retention) -> None:
        with ExitStack() as held:
            remote = self.open(local) if isinstance(local, RunDir) else self._counterpart(local)
            if remote.is_named:
                held.enter_context(remote.locked())
            held.enter_context(blaming_a_lost_lock(remote.lock.check))
            remote.quarantine_later(step, step if self._rollback_step is None else min(step, self._rollback_step))
            self._rollback_step = None
            for each in (*_lacking(retention.best, step, local, remote), step):
                # Or a damaged one could take the place of the mirror's last valid one.
                require_valid(local.path(each), Scope(Depth.BYTES, Purpose.LOAD))
                _copy(local.path(each), remote, each, check=False, sharing=(self._sharing, retention))
            self._copy_pins(local, remote)
            remote.prune(retention)
            remote.committer.recover()
        logger.info("Copied %s to %s.", local.path(step), remote.path(step))

    def _copy_pins(self, local: SaveDir, remote: SaveDir) -> None:
        """They stay there until they are unpinned there, since a fresh node knows nothing of them."""
        for step, path in local.checkpoints():
            if path not in self._pinned and is_pinned(path) and remote.manifest_of(step) is not None:
                pin(remote.path(step))
                self._pinned.add(path)

    def wait_for_copy(self) -> None:
        if self._copied is not None and not self._copied.is_set():
            logger.info("Waiting for the copy to %s to finish.", self.root)
            self._copied.wait()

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

    def fetch_newest(self, local: RunDir, depth: Depth = Depth.BYTES) -> None:
        """Unless the local folder has as new a one, which is valid to that `depth`. A Trainer's best comes too."""
        remote = self._counterpart(local)
        assert isinstance(remote, RunDir)
        _quarantine_given_up(local, remote)
        here, there = dict(reversed(local.checkpoints())), dict(reversed(remote.checkpoints()))

        def probe(step: int, _: str) -> Problem | None:
            problem = probe_files(step, here[step], depth=_for(here[step], depth)) if step in here else None
            if step in there and (problem or step not in here):
                if problem := self._fetch(there[step], local, step):
                    logger.warning("%s It is skipped.", problem.message)
                else:
                    self.fetched = local.path(step)
            return problem

        both = sorted((here | there).items(), reverse=True) if there else []
        if (chosen := select(self.root, both.copy, probe).or_raise()) is None:
            if not here:
                warn_of_strays(self.root)
            return
        best = best_step(local.path(chosen[0]))
        if (
            best is not None
            and best in there
            and best not in (*here, chosen[0])
            and (problem := self._fetch(there[best], local, best))
        ):
            logger.warning("The best checkpoint cannot be fetched. %s", problem.message)

    def fetch(self, local: RunDir, step: int, depth: Depth = Depth.BYTES) -> None:
        """For a step that the user has named, unless it is whole here."""
        source = self._counterpart(local).path(step)
        scope = Scope(_for(local.path(step), depth), Purpose.LOAD, step)
        is_needed = detect(source).has_manifest and first_problem(local.path(step), scope)
        if is_needed and (problem := self._fetch(source, local, step, Purpose.LOAD)):
            raise problem.error()

    def fetch_named(self, path: str, depth: Depth) -> None:
        """Unless the one here is as new and whole to that `depth`, or is another tool's."""
        source = self._counterpart(local := NamedDir(path))
        here, there = local.manifest_of(0), source.manifest_of(0)
        if there is None or ((layout := detect(path)).is_finished and not layout.has_manifest):
            return
        is_outdated = here is None or _is_outdated(here, there) or probe_files(None, path, depth=depth)
        if is_outdated and (problem := self._fetch(source.root, local, None)):
            raise problem.error()

    def _fetch(
        self, source: str, local: SaveDir, step: int | None, purpose: Purpose = Purpose.RESUME
    ) -> Problem | None:
        """Why it is of no use, if it is not."""
        if problem := first_problem(source, Scope(Depth.SIZES, purpose, step)):
            return problem
        logger.warning("Fetching %s.", source)
        with local.locked():
            try:
                _copy(source, local, step or 0, check=True)
            except CorruptCheckpointError as error:
                return error.problem
        return None
