"""All that is wrong with one checkpoint of a run, ours or a stock framework's. No torch but for pickled weights."""

from collections.abc import Iterator
from functools import cached_property

from safeckpt.errors import CorruptCheckpointError, some_of
from safeckpt.layouts import framework
from safeckpt.layouts.faults import Fault, reason_of
from safeckpt.layouts.files import weight_checks
from safeckpt.layouts.files.checks import Checker
from safeckpt.layouts.huggingface import is_ours, training_members, usual_weights
from safeckpt.layouts.native import (
    ALL,
    current,
    damage_in,
    has_manifest,
    read_manifest,
    wrong_sizes,
)
from safeckpt.layouts.opening import open_checkpoint
from safeckpt.storage import fs
from safeckpt.tensorio.read.checkpoint import Checkpoint


def evident_faults(path: str, step: int | None, *, must_be_finite: bool = True) -> Iterator[Fault]:
    """As far as the manifest and the sizes of the files show."""
    try:
        manifest = read_manifest(path)
    except CorruptCheckpointError as error:
        yield Fault("corrupt" if has_manifest(path) else "unfinished", reason_of(error))
        return
    for found, damage in wrong_sizes(path, manifest, manifest.needed):
        yield Fault("missing-file" if found is None else "corrupt", reason_of(damage))
    yield from _if_renamed(path, step, manifest.step)
    if manifest.non_finite and must_be_finite:
        examples = some_of(manifest.non_finite, 3)
        yield Fault("nan-weights", f"{path}: it has NaN or infinite parameters, such as {examples}.")


def _if_renamed(path: str, step: int | None, held: int) -> Iterator[Fault]:
    if step not in (None, held):
        yield Fault("renamed", f"{path}: it holds step {held}, so it was renamed.")


def evident_fault(path: str, step: int | None, *, must_be_finite: bool = True) -> str | None:
    return next((fault.message for fault in evident_faults(path, step, must_be_finite=must_be_finite)), None)


class Examination:
    def __init__(self, path: str, step: int | None, *, thorough: bool = True, share: slice = ALL) -> None:
        """Unless `thorough`, no tensor is read. Of our own files, only this `share` is."""
        self._path, self._step, self._thorough, self._share = path, step, thorough, share
        self.is_ours = not fs.is_folder(path) or has_manifest(path) or framework.has_lost_its_manifest(path)
        self.remarks: list[Fault] = []
        """What `faults` has come across that does not stop a resume."""

    @cached_property
    def is_whole_state(self) -> bool:
        """Whether `save` wrote a model and an optimizer here, as one weights folder."""
        name = usual_weights(fs.listdir(self._path))
        try:
            if name is None or framework.is_stock(self._path) or not is_ours(weights_file := fs.join(self._path, name)):
                return False
            with open_checkpoint(weights_file) as checkpoint:
                return checkpoint.structure.holds_optimizer_state(checkpoint.root)
        except CorruptCheckpointError:  # which `faults` will find again
            return False

    def faults(self) -> Iterator[Fault]:
        """Those that are quick to find come first."""
        return self._of_ours(current(self._path)) if self.is_ours else self._of_stock()

    def _of_ours(self, path: str) -> Iterator[Fault]:
        evident = list(evident_faults(path, self._step))
        yield from evident
        if not self._thorough:
            return
        try:
            damage = damage_in(path, configs=False, share=self._share)
        except CorruptCheckpointError as error:  # of the manifest
            damage = [str(error)]
        known = {fault.message for fault in evident}
        yield from (Fault("corrupt", reason) for reason in map(reason_of, damage) if reason not in known)

    def _of_stock(self) -> Iterator[Fault]:
        path, checker = self._path, Checker(thorough=self._thorough)
        if self.is_whole_state:
            checker.check(path)
            yield from (Fault("corrupt", reason_of(problem)) for problem in checker.report().problems)
            return
        yield from framework.gaps_in(path, exact=True)
        if lost := framework.ranks_lost_since_the_last(path):
            cause = "That is right only if the run went on with fewer ranks."
            self.remarks.append(
                Fault("fewer-ranks", f"{path}: it lacks {some_of(lost, 3)}, unlike the one before. {cause}")
            )
        if self._share.start:  # the first rank reads them all
            return
        members = training_members(path, need_weights=False)
        if "model" not in members and (name := usual_weights(fs.listdir(path))):
            members["model"] = fs.join(path, name)
        found: list[Fault] = []
        for key, file in members.items():
            if key.startswith("model"):
                checker.check(file, lambda opened: found.extend(self._of_weights(opened, checker)))
            else:
                checker.check_archive(file)
        checker.check_beside(path)
        yield from (Fault("corrupt", reason_of(problem)) for problem in checker.report().problems)
        yield from found
        if self._step is not None and not checker.problems and fs.is_file(fs.join(path, framework.TRAINER_STATE)):
            yield from _if_renamed(path, self._step, framework.trainer_state(path)["global_step"])
        self.remarks += [Fault("unchecked", message) for message in checker.report().unchecked]

    def _of_weights(self, opened: Checkpoint, checker: Checker) -> Iterator[Fault]:
        if empty := weight_checks.placeholders(opened):
            message = f"{opened.name}: it has empty ZeRO-3 placeholders for weights, such as {some_of(empty, 2)}."
            if framework.engine_files(self._path):
                advice = "DeepSpeed resumes from its own files. For real weights, run zero_to_fp32.py."
                self.remarks.append(Fault("empty-weights", f"{message} {advice}"))
            else:
                yield Fault("empty-weights", message)
        if self._thorough and (spoilt := weight_checks.with_nan(opened, checker.note)):
            yield Fault("nan-weights", f"{opened.name}: it has NaN weights, such as {some_of(spoilt, 3)}.")
        if prefixes := weight_checks.wrapper_prefixes(list(opened.structure.by_label(opened.root))):
            message = (
                f"{opened.name}: its keys have the wrapper prefix {some_of(prefixes)}. safeckpt loads them, and stock "
                f"code skips them. For that, run safeckpt convert --strip-prefix {prefixes[0]}"
            )
            self.remarks.append(Fault("wrapper-prefix", message))
