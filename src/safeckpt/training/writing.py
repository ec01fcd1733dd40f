"""Writing a checkpoint's files on every rank, and committing them on rank 0."""

import os
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from datetime import datetime, timezone
from functools import partial
from typing import Any

from safeckpt.commit.incremental import Donors, Sharing, version_of
from safeckpt.commit.protocol import Staged, commit
from safeckpt.distributed.ranks import Ranks
from safeckpt.errors import some_of
from safeckpt.format.entries import HOST
from safeckpt.format.finite import FiniteWatch
from safeckpt.format.header import Draft
from safeckpt.format.index import INDEX_SUFFIX
from safeckpt.format.manifest import ATTACHED, CONFIG, INDEX, MANIFEST, PLACES, File, Manifest, checksum_of
from safeckpt.layouts.native import checksum_of_file, diverged
from safeckpt.runs.base import SaveDir
from safeckpt.runs.retention import Retention
from safeckpt.runtime import progress
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common.interface import Fence, naming
from safeckpt.storage.common.names import TEMPORARY_FILE, UNFINISHED
from safeckpt.storage.common.retrying import retrying
from safeckpt.storage.lock import blaming_a_lost_lock
from safeckpt.tensorio.write import background
from safeckpt.tensorio.write.flat_file import draft_of, write_values
from safeckpt.training.committed import Committed
from safeckpt.training.divergence import Divergence, Verdict
from safeckpt.training.entries import TensorFile
from safeckpt.training.incremental import Incremental
from safeckpt.training.save_plan import SavePlan

_MOST_NON_FINITE = 10


@dataclass
class WriteJob:
    """One save, from its plan on. It touches no live state unless the plan holds some."""

    folder: SaveDir
    fence: Fence
    retention: Retention
    ranks: Ranks
    step: int
    staged: str
    metrics: Mapping[str, float]
    divergence: Divergence
    serial: int
    """As in the manifest. For a named folder, that of its copy in the mirror."""
    incremental: Incremental | None
    stall_seconds: Callable[[], float]
    then: Callable[[Committed], None]
    """For rank 0, once all is done."""
    plan: SavePlan

    def __call__(self) -> None:
        call, path, started = f"the writing of step {self.step}", self.folder.path(self.step), time.monotonic()
        try:
            reports = self.ranks.run_on_all(call, partial(self._write, self._find_donors(call)))
            nbytes = self.ranks.run_on_first(call, lambda: self._commit(reports))
        except BaseException:
            # A rank that is out of reach may still be writing, to a folder that must keep its mark.
            if self.ranks.leads and (not self.folder.committer.writes_in_place or self.ranks.is_connected):
                self.folder.clean_up()
            raise
        background.note_committed()
        has_diverged = any(report["non_finite"] for report in reports)
        if not has_diverged and not any(report["suspect"] for report in reports):
            self.divergence.note_healthy(path)
        seconds = self.stall_seconds(), time.monotonic() - started
        shared = sum(reports[rank]["shared"] for rank in self.ranks.node_ranks)
        committed = Committed(self.step, path, nbytes, nbytes - shared, *seconds, has_diverged) if nbytes else None
        # Where each node has a copy, none removes the one before until all have this one.
        self.ranks.run_on_first(call, partial(self._finish, committed))

    def _finish(self, committed: Committed | None) -> None:
        self.folder.after_commit(self.retention)
        if committed is not None and self.ranks.rank == 0:
            self.then(committed)

    def _path(self, name: str = "") -> str:
        return fs.join(self.staged, name)

    def _find_donors(self, call: str) -> Sharing | None:
        """None unless this rank has a file that may be shared."""
        if self.incremental is None:
            return None
        sharing = self.incremental.sharing
        is_wanted = sharing.is_worth_trying(self.staged) and any(file.last_checksum for file in self.plan.files)
        if not any(self.ranks.exchange(call, is_wanted or None)):
            return None

        def find() -> tuple[list[str], str | None]:
            coming = Manifest(self.step, self.ranks.count, "", dict(self.metrics), [], {}, {})
            paths, fallback = self.folder.donors_for(coming, self.retention)
            return list(map(os.path.basename, paths)), fallback and os.path.basename(fallback)

        names, fallback = self.ranks.run_on_first(call, find)
        donors = Donors(list(map(self.folder.beside, names)), fallback and self.folder.beside(fallback))
        self.ranks.run_on_all(call, lambda: sharing.begin(donors, self.staged, self.fence) if is_wanted else None)
        return sharing if is_wanted else None

    def _write(self, sharing: Sharing | None) -> dict[str, Any]:
        """Returns what the manifest must say of this rank's files."""
        files: dict[str, File] = {}
        drafts: dict[str, Draft] = {}
        parameters: list[str] = []
        others: dict[str, bool] = {}
        shared = 0
        progress.expect(sum(entry.nbytes for file in self.plan.files for entry in file.flat.entries))
        for file in self.plan.files:
            dtypes = {index: entry.dtype for index, entry in enumerate(file.flat.entries) if entry.device != HOST}
            draft, watch = draft_of(file.flat, {}, file.marks), FiniteWatch(dtypes, file.masks)
            with self._naming(file.name):
                if sharing is not None and _share(sharing, file, draft, watch):
                    shared += draft.file_size
                else:
                    retrying(partial(self._write_tensors, file, draft, watch))
                version = version_of(self._path(file.name), draft.file_size) if self.incremental else ""
            files[file.name], drafts[file.name] = File(draft.file_size, draft.digest, file.role, version), draft
            for index, has_nan in sorted(watch.failed.items()):
                if index in file.parameters:
                    parameters.append(file.paths[index])
                else:
                    others[file.paths[index]] = has_nan or others.get(file.paths[index], False)
        if self.incremental is not None:
            self.incremental.note(drafts)
        for name, content in self.plan.configs.items():
            if not fs.exists(self._path(name)):  # a user's own stands
                files[name] = self._write_bytes(name, content, CONFIG)
        for name, content in self.plan.indexes(drafts).items():
            files[name] = self._write_bytes(name, content, INDEX)
        verdict = Verdict(parameters, [])
        if not parameters:
            verdict = self.divergence.judge(others, self.plan.optimizers, self.folder, self.step, self.ranks.rank)
        return {
            "files": {name: astuple(file) for name, file in files.items()},
            "non_finite": _first_few(verdict.diverged),
            "suspect": _first_few(verdict.suspect),
            "shared": shared,
            "moved": self.plan.moved_by(self.ranks.rank),
        }

    def _write_tensors(self, file: TensorFile, draft: Draft, watch: FiniteWatch) -> None:
        with fs.new_file(self._path(file.name), draft.file_size, self.fence) as sink:
            write_values(sink, draft, file.flat.values, watch)

    @contextmanager
    def _naming(self, name: str = "") -> Iterator[None]:
        with (
            blaming_a_lost_lock(self.fence),
            naming(fs.join(self.folder.path(self.step), name).rstrip(os.sep), saving=True),
        ):
            yield

    def _write_bytes(self, name: str, content: bytes, role: str) -> File:
        with self._naming(name):
            fs.write_new(self._path(name), content, self.fence)
        return File(len(content), checksum_of(content), role)

    def _attached(self, written: Container[str]) -> Iterator[tuple[str, File]]:
        """What frameworks and hooks have put in the folder, made as durable as the rest."""
        for name in fs.files_in(self.staged):
            if (
                name not in written
                and name not in (UNFINISHED, MANIFEST)
                and not TEMPORARY_FILE.fullmatch(os.path.basename(name))
            ):
                path, role = self._path(name), CONFIG if name in self.plan.editable else ATTACHED
                with self._naming(name):
                    fs.sync_written(path)
                    yield name, File(fs.size_of(path) or 0, checksum_of_file(path), role)

    def _commit(self, reports: list[dict[str, Any]]) -> int | None:
        """Returns the size of the checkpoint. None if it is not to replace the one that is there."""
        path, here, earlier = self.folder.path(self.step), self.ranks.node_ranks, self.folder.manifest_of(self.step)
        files = {name: File(*facts) for rank in here for name, facts in reports[rank]["files"].items()}
        for name, content in self.plan.shard_maps([report["moved"] for report in reports]).items():
            files[name] = self._write_bytes(name, content, PLACES)
        indexes = {name.removesuffix(INDEX_SUFFIX): name for name, file in files.items() if file.role == INDEX}
        manifest = Manifest(
            step=self.step,
            ranks=self.ranks.count,
            time=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            metrics={**(earlier.metrics if earlier else {}), **self.metrics},
            non_finite=_first_few(name for report in reports for name in report["non_finite"]),
            entries={
                entry: {rank: indexes.get(name, name) for rank, name in names.items()}
                for entry, names in self.plan.entries.items()
            },
            files=files | dict(self._attached(files)),
            site=here if len(here) < self.ranks.count else None,
            places={entry: name for entry, (name, _) in self.plan.places.items()},
            suspect=_first_few(name for report in reports for name in report["suspect"]),
            serial=max(self.serial, earlier.serial if earlier else 0) + 1 if self.folder.is_named else self.serial,
        )
        if manifest.non_finite and earlier and not earlier.non_finite:
            logger.warning("%s is not replaced: the state now has %s.", path, diverged(manifest))
            return None
        with self._naming():
            commit(self.folder.committer, staged := Staged.of(self.staged, manifest))
        if manifest.non_finite:
            logger.warning("%s has %s. A resume will skip it.", path, diverged(manifest))
        elif unmentioned := [name for name in manifest.suspect if name not in self.divergence.mentioned]:
            self.divergence.mentioned.update(unmentioned)
            logger.warning(
                "%s: %s turned NaN or infinite. That may be meant, so a resume will take this checkpoint, and "
                "retention also keeps the last healthy one of an earlier step.",
                path,
                some_of(unmentioned, 3),
            )
        return manifest.nbytes + len(staged.manifest or b"")


def _share(sharing: Sharing, file: TensorFile, draft: Draft, watch: FiniteWatch) -> bool:
    def is_unchanged() -> bool:
        write_values(None, draft, file.flat.values, watch)
        return draft.digest == file.last_checksum

    return sharing.share(file.name, File(draft.file_size, file.last_checksum, file.role), is_unchanged)


def _first_few(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(paths))[:_MOST_NON_FINITE]
