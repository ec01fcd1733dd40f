"""Settling on the checkpoint that all ranks can use."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from safeckpt.distributed.rank_groups import RankGroups, on_each
from safeckpt.distributed.ranks import Ranks
from safeckpt.errors import CheckpointError, Problem, some_of
from safeckpt.format.manifest import MANIFEST
from safeckpt.layouts.base import ALL, Depth, Layout, Purpose, Scope
from safeckpt.layouts.check import first_problem, require_valid
from safeckpt.layouts.detect import detect
from safeckpt.restore.postcheck import PARTLY_WRITTEN
from safeckpt.runs.discovery import run_in
from safeckpt.runs.run_dir import RunDir
from safeckpt.runs.selection import REPLACED, Selection, probe_files, select
from safeckpt.runs.strays import warn_of_strays
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.tensorio import in_flight
from safeckpt.training.loading import CALL, Load, first_of

_CHOICE = "the choice of a checkpoint"


def _names_in(root: str) -> list[tuple[int, str]]:
    """Ranks may reach the root by different paths, so they exchange relative ones."""
    return [(step, fs.relative(path, root)) for step, path in run_in(root).checkpoints()]


def select_newest(
    root: str, groups: RankGroups, progress: bool | None, damaged: Mapping[str, Problem] | None = None
) -> tuple[int, Layout] | None:
    """The newest checkpoint that is valid on every node, with its step. Nothing is loaded or changed.

    A caller that passes `damaged` leaves the tensors' checksums to its load, and comes back with what that has found.
    """
    ranks, own = groups.ranks, list[str]()
    # Where all see one folder, each reads its share of the files.
    share = ALL if groups.each_node else slice(ranks.rank, None, ranks.count)

    def candidates() -> list[tuple[int, str]]:
        seen = ranks.run_on_all(_CHOICE, partial(_names_in, root))
        own[:] = [fs.join(root, name) for _, name in seen[ranks.rank]]
        found = {name: step for names in seen for step, name in names}
        return [(found[name], fs.join(root, name)) for name in sorted(found, key=lambda name: -found[name])]

    def probe(step: int, path: str) -> Problem | None:
        if path not in own:
            return Problem("missing-file", path, f"rank {ranks.rank} does not see it. Copy it to that rank's node.")
        if damaged and path in damaged:
            return damaged[path]
        # Only a manifest tells of NaN without a look at the values.
        is_deferred = damaged is not None and fs.is_file(fs.join(path, MANIFEST))
        if not groups.checks_files and (groups.each_node or is_deferred):
            return None
        return probe_files(step, path, progress, share, Depth.SIDE_FILES if is_deferred else Depth.BYTES)

    selection = select(root, candidates, lambda *at: first_of(ranks.run_on_all(_CHOICE, lambda: probe(*at))))
    chosen = selection.or_raise()
    if ranks.rank == 0:
        selection.report_skipped() if chosen else warn_of_strays(root)
    return (chosen[0], loadable(chosen[1])) if chosen else None


def validate(path: str, groups: RankGroups) -> Layout:
    """For a checkpoint that the user has named: check what loading its entries will not."""

    def check() -> int | None:
        in_flight.wait_for(path)
        fs.listdir(path)  # the system's own error, if it is no folder
        require_valid(path, Scope(Depth.SIDE_FILES if groups.checks_files else Depth.SIZES, Purpose.LOAD))
        return manifest.step if (manifest := detect(path).manifest) else None

    if len(steps := set(groups.ranks.run_on_all(_CHOICE, check))) > 1:
        raise CheckpointError(
            f"the ranks were given different checkpoints, of steps {sorted(steps, key=str)}. Give all the same one, or "
            "let the framework pick the newest.",
            path=path,
        )
    return loadable(path)


def loadable(path: str) -> Layout:
    """So that a framework hears of what cannot be loaded before it begins to."""
    if variant := (layout := detect(path)).unread_variant:
        raise variant
    return layout


class Resume:
    """Checks each candidate by loading it, so that a valid one is read once. The folder must be locked."""

    def __init__(
        self,
        run_dir: RunDir,
        state: Mapping[str, Any],
        ranks: Ranks,
        progress: bool | None,
        repair: Callable[[], None] | None = None,
    ) -> None:
        """`repair` replaces damaged checkpoints from the mirror."""
        self._run_dir, self._state, self._ranks, self._progress, self._touched = run_dir, state, ranks, progress, False
        self._repair = repair
        self.loaded: Load | None = None

    def _found(self) -> list[tuple[int, str]]:
        names = self._ranks.run_on_first(CALL, partial(_names_in, self._run_dir.root))
        return [(step, self._run_dir.within(name)) for step, name in names]

    def newest(self) -> int | None:
        """Load the newest valid checkpoint, and return its step. None if there is no checkpoint at all."""
        selection = select(self._run_dir.root, self._found, partial(self._attempt, Purpose.RESUME))
        # If none is valid they stay where they are, so that the next launch does not take the folder for a new run's.
        chosen = selection.or_raise(*[PARTLY_WRITTEN] * self._touched, by_hand="resume(step=...)")
        self._ranks.run_on_first(CALL, partial(self._report, selection))
        return chosen[0] if chosen else None

    def _report(self, selection: Selection) -> None:
        if selection.chosen is None:
            warn_of_strays(selection.root)
            return
        found = run_in(selection.root)
        # Folders with other names cannot outrank what this run saves, so they stay.
        selection.report_skipped(self._run_dir.committer.quarantine if found.prefix == self._run_dir.prefix else None)
        if not found.counts_steps:
            logger.warning("%s: its number counts epochs or saves, and is what resume() returns.", selection.chosen[1])

    def exactly(self, step: int) -> int:
        if step not in (paths := dict(reversed(self._found()))):
            held = f"steps {some_of(sorted(paths, reverse=True), 10)}" if paths else "no checkpoint"
            raise CheckpointError(f"{self._run_dir.path(step)} does not exist. {self._run_dir.root} holds {held}.")
        if (problem := self._attempt(Purpose.LOAD, step, paths[step])) is not None:
            if problem.code == REPLACED:
                return self.exactly(step)
            way_on = "Without step=, resume() takes the newest valid checkpoint."
            raise problem.error(way_on, *[PARTLY_WRITTEN] * self._touched)
        return step

    def _attempt(self, purpose: Purpose, step: int, path: str) -> Problem | None:
        """Load one checkpoint, or say why it is not valid. Any other failure is raised on all ranks."""
        layout = on_each(self._ranks, CALL, partial(detect, path))
        # Only a manifest tells of NaN without a look at the values.
        scope = Scope(Depth.SIZES if layout.has_manifest else Depth.BYTES, purpose, step)
        if problem := first_of([self._ranks.run_on_first(CALL, lambda: first_problem(path, scope))]):
            return problem
        load = Load(layout.folder, self._state, self._ranks, verify_all=True, was_touched=self._touched)
        try:
            problem = load.attempt(self._progress)
        except CheckpointError as error:
            if not self._touched or load.touched:
                raise
            note = "A newer checkpoint turned out to be damaged while it was being loaded."
            raise error.with_note(f"{note} {PARTLY_WRITTEN}") from error
        self._touched |= load.touched
        if problem is not None and (repair := self._repair) is not None:
            self._repair = None
            repair()
            return problem._replace(code=REPLACED)
        if problem is None:
            self.loaded = load
            load.ready_for_training()
            load.restore_random_state()  # last, since a load hook may draw from it
        return problem
