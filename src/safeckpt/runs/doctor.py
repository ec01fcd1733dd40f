"""A verdict on each checkpoint of a run, and where to resume from. It changes nothing."""

import errno
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from safeckpt.commit import in_place
from safeckpt.errors import CheckpointError, CorruptCheckpointError, some_of
from safeckpt.layouts import framework
from safeckpt.layouts.check import Examination
from safeckpt.layouts.faults import INCOMPLETE, Fault, reason_of
from safeckpt.layouts.files import weight_checks
from safeckpt.layouts.huggingface import training_members
from safeckpt.layouts.native import check_file, current, has_manifest, read_manifest
from safeckpt.layouts.opening import open_checkpoint
from safeckpt.layouts.torch_save.secrets import holds_secret
from safeckpt.runs.selection import runs_in
from safeckpt.storage import fs

_ARGUMENTS = "training_args.bin"
_LOOSE = re.compile(r"\.ckpt$|(checkpoint|ckpt|step|epoch|iter|last).*\.(pt|pth|bin|safetensors)$")


@dataclass(frozen=True)
class Verdict:
    path: str
    number: int | None
    faults: list[Fault]
    warnings: list[Fault]

    @property
    def status(self) -> str:
        if not self.faults:
            return "sound"
        return "incomplete" if any(fault.code in INCOMPLETE for fault in self.faults) else "damaged"


@dataclass(frozen=True)
class RunReport:
    checkpoints: list[Verdict]
    """Newest first, and then those that have no number."""
    warnings: list[Fault]
    counts_steps: bool

    @property
    def resume(self) -> Verdict | None:
        """As `latest` chooses. Names that have no number say nothing of their order, so only a lone one serves."""
        numbered = [each for each in self.checkpoints if each.number is not None]
        candidates = numbered or (self.checkpoints if len(self.checkpoints) == 1 else [])
        return next((each for each in candidates if not each.faults), None)

    @property
    def lost(self) -> list[Verdict]:
        resume = self.resume
        return [] if resume is None else self.checkpoints[: self.checkpoints.index(resume)]

    @property
    def steps_lost(self) -> int | None:
        """Up to the newest save that was begun. The run may have got further."""
        if self.resume is None or self.resume.number is None or not self.counts_steps:
            return None
        return (self.checkpoints[0].number or 0) - self.resume.number


def is_checkpoint(path: str) -> bool:
    if not fs.is_folder(path):
        return False
    return (
        has_manifest(path) or framework.has_lost_its_manifest(path) or bool(training_members(path, need_weights=False))
    )


def refuse_unordered(root: str) -> None:
    """For a folder in which `latest` has found nothing, which must not pass for a new run's if it has checkpoints."""
    if is_checkpoint(root):
        raise CheckpointError("this is one checkpoint. Pass the folder of the run, which holds it.", path=root)
    inner = (fs.join(folder, name) for folder in (root, fs.join(root, "checkpoints")) for name in fs.names_in(folder))
    shown = (path for path in inner if not os.path.basename(path).startswith((".", "_")))
    if found := [
        os.path.basename(path)
        for path in shown
        if _LOOSE.search(os.path.basename(path)) or (is_checkpoint(path) and not in_place.is_leftover(path))
    ]:
        raise CheckpointError(
            f"it holds {some_of(sorted(found), 3)}, and their order is not known. Only folders called "
            "checkpoint-N, checkpoint_N, step_N or epoch_N are ordered. Choose one yourself.",
            path=root,
        )


def examine_run(root: str, *, thorough: bool) -> RunReport:
    names, (folder, *rivals) = sorted(fs.listdir(root)), runs_in(root)
    numbered = {} if rivals else folder.checkpoints()
    if not numbered and is_checkpoint(root):
        return RunReport([_verdict(root, None, thorough)], [], counts_steps=False)
    verdicts = [_verdict(path, step, thorough) for step, path in numbered.items()]
    for step, path in folder.unfinished().items():
        fault = Fault("unfinished", f"{path}: this save was cut off, or is still under way.")
        verdicts.append(Verdict(path, step, [fault], []))
    verdicts.sort(key=lambda verdict: -(verdict.number or 0))
    judged = {verdict.path for verdict in verdicts}
    others = [fs.join(root, name) for name in names if not name.startswith(".")]
    verdicts += [_verdict(path, None, thorough) for path in others if path not in judged and is_checkpoint(path)]
    if not verdicts:
        raise FileNotFoundError(errno.ENOENT, "There is no training checkpoint here. For other files, use verify", root)
    # A live run may have removed some meanwhile.
    present = [verdict for verdict in verdicts if fs.exists(verdict.path)]
    return RunReport(present, list(_leaks(root)), folder.counts_steps)


def _verdict(path: str, step: int | None, thorough: bool) -> Verdict:
    examination = Examination(path, step, thorough=thorough)
    try:
        faults = list(examination.faults())
        warnings = [*examination.remarks, *_leaks(path)]
        if not faults:
            warnings += _edited_configs(path) if examination.is_ours and thorough else ()
            warnings += _of_ours(path) if examination.is_ours or examination.is_whole_state else _of_stock(path)
    except CorruptCheckpointError as error:
        return Verdict(path, step, [Fault("corrupt", reason_of(error))], [])
    except OSError as error:  # the other checkpoints may still be read
        return Verdict(path, step, [Fault("unreadable", f"{error.filename or path}: {error.strerror}.")], [])
    return Verdict(path, step, faults, warnings)


def _no_optimizer(path: str) -> Fault:
    return Fault("no-optimizer", f"{path}: it has no optimizer state, so training cannot go on as it was.")


def _edited_configs(path: str) -> Iterator[Fault]:
    manifest = read_manifest(path := current(path))
    for name in sorted(manifest.files.keys() - set(manifest.needed)):
        try:
            check_file(path, manifest, name)
        except CorruptCheckpointError as error:
            yield Fault("changed-config", f"{reason_of(error)} No resume needs it.")


def _of_stock(path: str) -> Iterator[Fault]:
    if "optimizer" not in training_members(path) and not framework.engine_files(path):
        yield _no_optimizer(path)


def _of_ours(path: str) -> Iterator[Fault]:
    with open_checkpoint(path) as checkpoint:
        structure = checkpoint.structure
    if not structure.holds_optimizer_state(checkpoint.root):
        yield _no_optimizer(path)
    if prefixes := weight_checks.wrapper_prefixes(
        list(structure.by_label(structure.by_label(checkpoint.root).get("model")))
    ):
        yield Fault("wrapper-prefix", f"{path}: its keys have the wrapper prefix {some_of(prefixes)}.")


def _leaks(folder: str) -> Iterator[Fault]:
    path = fs.join(folder, _ARGUMENTS)
    try:
        if fs.is_file(path) and holds_secret(path):
            yield Fault("token", f"{path}: it holds a token in clear. Remove the file, and revoke the token if shared.")
    except CorruptCheckpointError:  # whose message could quote the file
        yield Fault("unchecked", f"{path}: it is damaged, so it was not searched for a token. No resume needs it.")
