"""What a run holds, from manifests and file sizes alone."""

import contextlib
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import partial

from safeckpt.commit.folders import holds_no_known_files
from safeckpt.errors import CorruptCheckpointError, some_of
from safeckpt.format.limits import MAX_HEADER_BYTES
from safeckpt.format.manifest import MANIFEST, parse_manifest
from safeckpt.layouts.detect import detect
from safeckpt.layouts.trainer import TRAINER_STATE, trainer_metrics, trainer_state
from safeckpt.runs.room import Links, room_of
from safeckpt.runs.run_dir import RunDir
from safeckpt.runs.selection import ATTEMPTS, is_gone
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common.names import INCOMING, PIN


@dataclass(frozen=True)
class CheckpointInfo:
    """One checkpoint of a run. Nothing here says that its bytes are intact, which `verify` checks."""

    step: int
    path: str
    metrics: dict[str, float] = field(default_factory=dict)
    nbytes: int = 0
    """Of the files that were committed with it, even those that it shares with another."""
    pinned: bool = False
    time: datetime | None = None
    """When it was saved."""
    diverged: bool = False
    """Whether a resume will skip it for NaN or infinite values."""


def list_with_room(run: RunDir) -> tuple[list[CheckpointInfo], int]:
    """And the bytes that they take together."""
    found = list_run(run, shared := dict[str, list[str]]())
    sizes = {info.path: info.nbytes for info in found}
    return found, Links({path: shared.get(path, ()) for path in sizes}).used(sizes)


def list_run(run: RunDir, shared: dict[str, list[str]] | None = None) -> list[CheckpointInfo]:
    """Oldest first. `shared` is given the files of each that may be in another too."""
    for _ in range(ATTEMPTS):
        steps = {path: step for step, path in reversed(run.checkpoints())}
        found = dict(
            zip(steps, fs.for_each(partial(_info, steps, {} if shared is None else shared), list(steps)), strict=True)
        )
        odd = [path for path, info in found.items() if info is None and not is_gone(path)]
        newest = next(reversed(steps), None)
        if newest is None or found[newest] or newest in odd:  # or else a live run has saved another since
            break
    if odd := [path for path in odd if not holds_no_known_files(path)]:
        names = some_of([fs.relative(path, run.root) for path in odd])
        logger.warning("%s: left out as incomplete or damaged: %s. `safeckpt doctor` says why.", run.root, names)
    return list(filter(None, found.values()))


def _info(steps: dict[str, int], shared: dict[str, list[str]], path: str) -> CheckpointInfo | None:
    step = steps[path]
    with contextlib.suppress(CorruptCheckpointError, FileNotFoundError):
        names = fs.names_in(folder := path)
        if MANIFEST not in names or INCOMING in names:  # which spares the usual one a dozen looks
            if not (layout := detect(path)).has_manifest:
                return _info_of_stock(step, path, PIN in names) if layout.is_resumable else None
            folder = layout.folder
        content = fs.read(name := fs.join(folder, MANIFEST), MAX_HEADER_BYTES)
        if (manifest := parse_manifest(name, content)).step == step:
            shared[path] = [name for name, file in manifest.files.items() if file.version]
            has_logs = not manifest.metrics and TRAINER_STATE in manifest.files
            return CheckpointInfo(
                step,
                path,
                trainer_metrics(trainer_state(folder)) if has_logs else manifest.metrics,
                manifest.nbytes + len(content),
                PIN in names,
                datetime.fromisoformat(manifest.time),
                bool(manifest.non_finite),
            )
    return None


def _info_of_stock(step: int, path: str, pinned: bool) -> CheckpointInfo:
    names = fs.files_in(path)
    saved = fs.modified_at(fs.join(path, TRAINER_STATE if TRAINER_STATE in names else names[-1]))
    return CheckpointInfo(
        step,
        path,
        trainer_metrics(trainer_state(path)) if TRAINER_STATE in names else {},
        room_of([path])[path],
        pinned,
        None if saved is None else datetime.fromtimestamp(saved, timezone.utc),
    )
