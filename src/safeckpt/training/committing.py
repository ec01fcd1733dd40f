"""Writing a checkpoint's files on every rank, and committing them on rank 0."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from safeckpt.distributed.ranks import Ranks
from safeckpt.engine import progress
from safeckpt.engine.store import draft_of, write_values
from safeckpt.engine.training_folder import check_complete
from safeckpt.errors import some_of
from safeckpt.format.manifest import MANIFEST, File, Manifest, checksum_of, dump_manifest
from safeckpt.storage import syscalls
from safeckpt.storage.base import naming
from safeckpt.storage.publish import new_file
from safeckpt.training.contents import Contents
from safeckpt.training.finite import FiniteWatch
from safeckpt.training.retention import Retention
from safeckpt.training.run_folder import RunFolder

logger = logging.getLogger("safeckpt")

_MOST_NON_FINITE = 10


@dataclass
class Commit:
    """One save, from its contents on. It touches no live state unless the contents do."""

    run: RunFolder
    retention: Retention
    ranks: Ranks
    step: int
    metrics: Mapping[str, float]
    contents: Contents

    def __call__(self) -> None:
        call = f"the writing of step {self.step}"
        self._staged: str = self.ranks.on_first(call, self._stage)
        try:
            reports = self.ranks.together(call, self._write)
        except BaseException:
            if self.ranks.rank == 0:
                self._tidy(retire=False)
            raise
        self.ranks.on_first(call, lambda: self._commit(reports))

    def _stage(self) -> str:
        return os.path.basename(self.run.hidden_path("new", self.step))

    def _path(self, name: str = "") -> str:
        return os.path.join(self.run.root, self._staged, name)

    def _write(self) -> dict[str, Any]:
        """Returns what the manifest must say of this rank's files."""
        files: dict[str, tuple[int, str]] = {}
        non_finite: list[str] = []
        progress.expect(sum(entry.nbytes for file in self.contents.files for entry in file.flat.entries))
        for file in self.contents.files:
            draft = draft_of(file.flat, {})
            watch = FiniteWatch({index: file.flat.entries[index].dtype for index in file.parameters}, file.masks)
            with self._naming(file.name), new_file(self._room_for(file.name), draft.file_size) as sink:
                write_values(sink, draft, file.flat.values, watch)
            files[file.name] = draft.file_size, draft.digest
            non_finite += [file.parameters[index] for index in sorted(watch.failed)]
        for name, content in self.contents.configs.items():
            self._write_bytes(name, content)
            files[name] = len(content), checksum_of(content)
        return {"files": files, "non_finite": non_finite[:_MOST_NON_FINITE]}

    def _naming(self, name: str = "") -> Any:
        return naming(os.path.join(self.run.path(self.step), name).rstrip(os.sep), saving=True)

    def _room_for(self, name: str) -> str:
        os.makedirs(os.path.dirname(self._path(name)), exist_ok=True)
        return self._path(name)

    def _write_bytes(self, name: str, content: bytes) -> None:
        with self._naming(name), new_file(self._room_for(name), len(content)) as sink:
            sink.write(memoryview(content), 0)

    def _commit(self, reports: list[dict[str, Any]]) -> None:
        earlier = self.run.manifest_of(self.step)
        manifest = Manifest(
            step=self.step,
            ranks=self.ranks.count,
            time=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            metrics={**(earlier.metrics if earlier else {}), **self.metrics},
            non_finite=[name for report in reports for name in report["non_finite"]][:_MOST_NON_FINITE],
            entries=self.contents.entries,
            files={name: File(*facts) for report in reports for name, facts in report["files"].items()},
        )
        try:
            self._write_bytes(MANIFEST, dump_manifest(manifest))
            with self._naming():
                for folder in (*manifest.folders, ""):
                    syscalls.sync_folder(self._path(folder))
                check_complete(self._path(), manifest)
                if manifest.non_finite and earlier and not earlier.non_finite:
                    place = self.run.set_aside(self.step, self._path().rstrip(os.sep))
                    logger.warning(
                        "Step %d is now NaN or infinite. Its earlier save stays, and this is %s.", self.step, place
                    )
                    return
                self.run.publish(self._path().rstrip(os.sep), self.step)
        except BaseException:
            self._tidy(retire=False)
            raise
        logger.info("Saved %s.", self.run.path(self.step))
        if manifest.non_finite:
            logger.warning(
                "%s has NaN or infinite parameters, such as %s. A resume will pass over it.",
                self.run.path(self.step),
                some_of(manifest.non_finite, 3),
            )
        self._tidy(retire=True)

    def _tidy(self, *, retire: bool) -> None:
        """A failure here loses nothing, so it neither stops training nor hides the failure before it."""
        try:
            if retire:
                self.run.retire(self.retention)
            else:  # the old checkpoint goes only once the new one's name is safe
                syscalls.sync_folder(self.run.root)
            self.run.sweep()
        except OSError as error:
            logger.warning("Could not remove old checkpoints from %s: %s", self.run.root, error)
