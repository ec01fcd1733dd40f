"""Writing a checkpoint's files on every rank, and committing them on rank 0."""

import os
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from typing import Any

from safeckpt.commit.protocol import Staged, commit
from safeckpt.distributed.ranks import Ranks
from safeckpt.errors import some_of
from safeckpt.format.finite import FiniteWatch
from safeckpt.format.header import Draft
from safeckpt.format.manifest import ATTACHED, CONFIG, MANIFEST, PLACES, File, Manifest, checksum_of
from safeckpt.format.shard_map import dump_shard_map
from safeckpt.layouts.native import checksum_of_file
from safeckpt.runs.base import SaveDir
from safeckpt.runs.retention import Retention
from safeckpt.runtime import progress
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common.interface import naming
from safeckpt.storage.common.names import TEMPORARY_FILE, UNFINISHED
from safeckpt.storage.common.retrying import retrying
from safeckpt.tensorio.write.flat_file import draft_of, write_values
from safeckpt.training.entries import TensorFile
from safeckpt.training.save_plan import SavePlan

_MOST_NON_FINITE = 10


@dataclass
class WriteJob:
    """One save, from its plan on. It touches no live state unless the plan holds some."""

    folder: SaveDir
    retention: Retention
    ranks: Ranks
    step: int
    staged: str
    metrics: Mapping[str, float]
    then: Callable[[], None] | None
    """For the first rank of each node, once all is done."""
    plan: SavePlan

    def __call__(self) -> None:
        call = f"the writing of step {self.step}"
        try:
            reports = self.ranks.run_on_all(call, self._write)
            self.ranks.run_on_first(call, lambda: self._commit(reports))
        except BaseException:
            # A rank that is out of reach may still be writing, to a folder that must keep its mark.
            if self.ranks.leads and (not self.folder.committer.writes_in_place or self.ranks.is_connected):
                self.folder.clean_up()
            raise
        # Where each node has a copy, none removes the one before until all have this one.
        self.ranks.run_on_first(call, self._finish)

    def _finish(self) -> None:
        self.folder.clean_up(self.retention)
        if self.then is not None:
            self.then()

    def _path(self, name: str = "") -> str:
        return fs.join(self.staged, name)

    def _write(self) -> dict[str, Any]:
        """Returns what the manifest must say of this rank's files."""
        files: dict[str, tuple[int, str, str]] = {}
        non_finite: list[str] = []
        progress.expect(sum(entry.nbytes for file in self.plan.files for entry in file.flat.entries))
        for file in self.plan.files:
            draft = draft_of(file.flat, {}, file.marks)
            watch = FiniteWatch({index: file.flat.entries[index].dtype for index in file.parameters}, file.masks)
            with self._naming(file.name):
                retrying(partial(self._write_tensors, file, draft, watch))
            files[file.name] = draft.file_size, draft.digest, file.role
            non_finite += dict.fromkeys(file.parameters[index] for index in sorted(watch.failed))
        for name, content in self.plan.configs.items():
            if not fs.exists(self._path(name)):  # a user's own stands
                self._write_bytes(name, content)
                files[name] = len(content), checksum_of(content), CONFIG
        for name, places in self.plan.places.values() if self.ranks.leads else ():
            self._write_bytes(name, content := dump_shard_map(places))
            files[name] = len(content), checksum_of(content), PLACES
        return {"files": files, "non_finite": non_finite[:_MOST_NON_FINITE]}

    def _write_tensors(self, file: TensorFile, draft: Draft, watch: FiniteWatch) -> None:
        with fs.new_file(self._path(file.name), draft.file_size) as sink:
            write_values(sink, draft, file.flat.values, watch)

    def _naming(self, name: str = "") -> Any:
        return naming(fs.join(self.folder.path(self.step), name).rstrip(os.sep), saving=True)

    def _write_bytes(self, name: str, content: bytes) -> None:
        with self._naming(name):
            fs.write_new(self._path(name), content)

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

    def _commit(self, reports: list[dict[str, Any]]) -> None:
        path, here, earlier = self.folder.path(self.step), self.ranks.node_ranks, self.folder.manifest_of(self.step)
        files = {name: File(*facts) for rank in here for name, facts in reports[rank]["files"].items()}
        manifest = Manifest(
            step=self.step,
            ranks=self.ranks.count,
            time=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            metrics={**(earlier.metrics if earlier else {}), **self.metrics},
            non_finite=list({name: None for report in reports for name in report["non_finite"]})[:_MOST_NON_FINITE],
            entries=self.plan.entries,
            files=files | dict(self._attached(files)),
            site=here if len(here) < self.ranks.count else None,
            places={entry: name for entry, (name, _) in self.plan.places.items()},
        )
        examples = some_of(manifest.non_finite, 3)
        if manifest.non_finite and earlier and not earlier.non_finite:
            logger.warning("%s is not replaced: parameters such as %s are now NaN or infinite.", path, examples)
            return
        with self._naming():
            commit(self.folder.committer, Staged.of(self.staged, manifest))
        logger.info("Saved %s.", path)
        if manifest.non_finite:
            logger.warning("%s has NaN or infinite parameters, such as %s. A resume will skip it.", path, examples)
