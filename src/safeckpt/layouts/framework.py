"""What the Trainer's and Accelerate's own checkpoints share: weights, a pickle for each other entry, no manifest."""

import os
import re
from abc import abstractmethod
from collections.abc import Container, Iterator
from functools import cached_property, partial
from itertools import chain

from safeckpt.errors import OTHER_TOOL, RESTORE, CheckpointError, Problem, some_of
from safeckpt.format.index import ADAPTER_WEIGHTS
from safeckpt.format.manifest import MANIFEST
from safeckpt.format.structure import Structure
from safeckpt.format.tree import Node
from safeckpt.layouts import finding
from safeckpt.layouts.base import Depth, Listing, Purpose, Scope, View
from safeckpt.layouts.engines.names import DCP, ZERO, EngineFiles
from safeckpt.layouts.files import weight_checks
from safeckpt.layouts.files.checks import archive_problems, file_problems, unchecked
from safeckpt.layouts.files.opener import Opener, Wanted
from safeckpt.layouts.huggingface import WeightsFolder
from safeckpt.runtime.log import logger
from safeckpt.runtime.switches import as_is_advice, is_taken_as_is
from safeckpt.storage import fs
from safeckpt.tensorio.read.checkpoint import Checkpoint, OnDamage, combined

# training_args.bin and Accelerate's sampler.bin are left out: they are pickled objects, not state.
_STATE_FILE = re.compile(
    r"(?P<key>(optimizer|scheduler|scaler|rng_state|random_states|custom_checkpoint|dl_state_dict)(_\d+)?)"
    r"\.(pt|pth|bin|pkl)"
)
# Accelerate's second and later models. Safetensors comes last, so that it wins.
_FURTHER_MODELS = (
    re.compile(r"pytorch_(?P<key>model(_fsdp)?_\d+)\.bin"),
    re.compile(r"(?P<key>model_\d+)\.safetensors"),
)
_INCOMPLETE = "checkpoint-is-incomplete.txt"
_ADAPTERS_NAME = re.compile(r"(\.modules_to_save)?\.default\b")
_FSDP_WEIGHTS = "pytorch_model_fsdp.bin"
_RANDOM = ("rng_state", "random_states")


def state_files(listing: Listing) -> dict[str, str]:
    """The names of those beside the weights, by entry. Empty for a folder that no framework has saved to."""
    names = listing.names
    files = {match["key"]: match[0] for match in map(_STATE_FILE.fullmatch, names) if match}
    further = filter(None, (model.fullmatch(name) for model in _FURTHER_MODELS for name in names))
    models = {match["key"].replace("_fsdp", ""): match[0] for match in further}
    return models | files if files else {}


def outdated_by_a_save(folder: str) -> list[str]:
    """A framework would take the optimizer that it once saved in `folder` for that of the new weights."""
    return list(state_files(Listing(folder)).values()) if fs.is_folder(folder) else []


class FrameworkCheckpoint(WeightsFolder):
    LAST_FILE: str
    """The framework writes it last, or as good as last."""
    WITHOUT_OPTIMIZER = ""
    """Another reason than a crash for the lack of an optimizer, for a message."""

    def __init__(self, listing: Listing) -> None:
        super().__init__(listing)
        self.is_finished = self.LAST_FILE in listing.names
        self.is_training = bool(state_files(listing) or (self.engines and not self.usual_weights))
        self.has_checkpoint_files |= bool(self.engines)

    @cached_property
    def engines(self) -> list[EngineFiles]:
        return finding.of_framework(self.listing)

    @abstractmethod
    def _required_entries(self, *, exact: bool) -> list[str]: ...

    def _problems_of_last_file(self, scope: Scope) -> Iterator[Problem]:
        return iter(())

    @property
    def _is_cut_off(self) -> bool:
        """Whether the framework has clearly begun it, and not finished."""
        return False

    @property
    def _is_our_state(self) -> bool:
        """Whether `save` wrote a whole state here, and a script some pickles of its own beside that."""
        return not self.is_finished and self._holds_training_state

    @property
    def files(self) -> dict[str, str]:
        return {} if self._is_our_state else self._files

    @cached_property
    def _side_files(self) -> dict[str, str]:
        return {key: fs.join(self.path, name) for key, name in state_files(self.listing).items()}

    @cached_property
    def _plain_files(self) -> dict[str, str]:
        """By entry, those that are not an engine's."""
        if not self._side_files and not (self.engines and self.is_finished):
            return {}
        # PEFT's place for an adapter that is not called `default`.
        adapters = (fs.join(self.path, name, ADAPTER_WEIGHTS) for name in self.listing.names)
        gathered = [fs.join(self.path, _FSDP_WEIGHTS)] * (_FSDP_WEIGHTS in self.listing.names)
        weights = self.usual_weights or next(filter(fs.is_file, chain(gathered, adapters)), None)
        return ({"model": weights} if weights else {}) | self._side_files

    @property
    def _files(self) -> dict[str, str]:
        if not self._plain_files and self.usual_weights:
            return {}
        return {key: each.folder for each in self.engines for key in each.entries} | self._plain_files

    def open(self, opener: Opener, wanted: Wanted | None, view: View) -> Checkpoint:
        # A save hook may have put the weights anywhere.
        is_whole = self.usual_weights or self.engines or (self.is_finished and len(self.files) > 1)
        # Beside weights that safeckpt wrote, another tool's state files are from an earlier save.
        if not self.files or not (view.to_resume or (is_whole and not self._has_our_weights())):
            return super().open(opener, wanted, view)
        # To go on from, the engine's weights are better: they have the live model's keys.
        plain = {
            key: file for key, file in self._plain_files.items() if not (view.to_resume and key in self.sharded_entries)
        }
        members = {key: opener.file(file) for key, file in plain.items() if wanted is None or wanted(key)}
        if "model" in members and "model" in self.sharded_entries and _has_no_weights(members["model"]):
            del members["model"]
        engines = self._open_engines_if_needed(opener, wanted, view, members)

        def make_root(structure: Structure, roots: list[Node]) -> Node:
            held = structure.by_label(roots.pop()) if engines else {}
            nodes = dict.fromkeys(key for key in self.files if key in plain or not engines or key in held) | held
            nodes |= dict(zip(members, roots, strict=True))
            return ["dict", *chain(*nodes.items())]

        checkpoint = combined(self.path, "training folder", [*members.values(), *filter(None, [engines])], make_root)
        checkpoint.folder, checkpoint.has_entry_files = self.path, True
        checkpoint.master_names = _first_names(engines) if engines and "model" in members else {}
        return checkpoint

    def _open_engines_if_needed(
        self, opener: Opener, wanted: Wanted | None, view: View, opened: Container[str]
    ) -> Checkpoint | None:
        def is_needed(key: str) -> bool:
            return key not in opened and (wanted is None or wanted(key))

        implied = ["scheduler"] * any(each.format == ZERO for each in self.engines)
        if not self.engines or not (any(map(is_needed, [*self.sharded_entries, *implied])) or not self.sharded_entries):
            return None
        try:
            return self._open_engines(opener, is_needed, view)
        except CheckpointError as error:
            if error.code != OTHER_TOOL or view.to_resume or "model" not in opened:
                raise
            logger.warning("%s So the optimizer is left out.", error.problem.message)
            return None

    def _open_engines(self, opener: Opener, wanted: Wanted | None, view: View) -> Checkpoint:
        from safeckpt.layouts.engines.reading import open_engines  # which needs torch

        return open_engines(self.path, self.engines, opener, wanted, view.rank)

    def _problems_of_engines(self, scope: Scope) -> Iterator[Problem]:
        if not self.engines or not _reads_files(scope):
            return
        from safeckpt.layouts.engines.reading import engine_problems

        read_values, to_resume = scope.depth is Depth.BYTES, scope.purpose is Purpose.RESUME
        try:
            yield from engine_problems(self.path, self.engines, read_values=read_values, to_resume=to_resume)
        except CheckpointError as error:
            if error.code != OTHER_TOOL or not self.is_frameworks:
                raise
            # The framework itself can still resume from it.
            yield unchecked(error.path, f"{error.reason} Only the CRCs of its files were checked.")
            for each in (each for each in self.engines if each.format != DCP):
                for name in (name for name in each.names if name.endswith((".pt", ".bin"))):
                    yield from archive_problems(fs.join(each.folder, name), read_values=read_values)

    def problems(self, scope: Scope) -> Iterator[Problem]:
        read_values = scope.depth is Depth.BYTES
        if scope.purpose is Purpose.VERIFY:
            # Without the framework's own marks, it may be a script's folder that was never meant to hold more.
            is_frameworks = self._is_cut_off or (self.is_finished and self.is_training)
            is_frameworks |= bool(self.engines) and (self.is_finished or not self.usual_weights)
            files = list(self._plain_files.values()) if is_frameworks or self.usual_weights else []
            yield from self._problems_of_files(
                files or ([] if is_frameworks and self.engines else [self._weights()]), read_values
            )
            if not is_frameworks:
                return
        elif self._is_our_state:
            yield from super().problems(scope)
            return
        yield from self._missing_state(exact=scope.purpose is Purpose.RESUME)
        if _reads_files(scope) and scope.purpose is not Purpose.VERIFY:
            yield from self._problems_of_entries(scope)
        yield from self._problems_of_engines(scope)
        if self.is_finished:
            yield from self._problems_of_last_file(scope)

    def _missing_state(self, *, exact: bool) -> Iterator[Problem]:
        """`exact` also wants what a resume could do without, though it would not be the same."""
        if _INCOMPLETE in self.listing.names:
            yield Problem("unfinished", self.path, f"it has {_INCOMPLETE}, so it is half written.")
        elif not self.is_finished:
            reason = f"it has no {self.LAST_FILE} (nor {MANIFEST}), so it is half written."
            yield Problem("unfinished", self.path, reason)
            return
        held = {*self.files, *["model"] * bool(self.usual_weights)}
        if any(each.format == ZERO for each in self.engines):
            held.add("scheduler")
        lacking = [key for key in self._required_entries(exact=exact) if key not in held]
        ranks = sorted(
            int(key.rpartition("_")[2] if key[-1].isdigit() else 0) for key in self.files if key.startswith(_RANDOM)
        )
        lacking += ["random"] * (exact and (not ranks or ranks[-1] >= len(ranks)))
        if lacking and ("model" in lacking or not is_taken_as_is(self.path)):
            cause = self.WITHOUT_OPTIMIZER * ("optimizer" in lacking)
            some = "some of " * bool(ranks and "random" in lacking)
            reason = f"it lacks {some}the {some_of(lacking)} state, so it is incomplete{cause}."
            advice = "" if "model" in lacking else f"{RESTORE} {as_is_advice(self.path)}"
            yield Problem("no-optimizer" if "optimizer" in lacking else "missing-file", self.path, reason, advice)

    def _problems_of_entries(self, scope: Scope) -> Iterator[Problem]:
        read_values = scope.depth is Depth.BYTES
        before = self._entries_of_previous() if scope.warnings else []
        if lost := [key for key in before if key.startswith(_RANDOM) and key not in self.files]:
            reason = f"it lacks {some_of(lost, 3)}, unlike the one before. That is right only if the world size shrank."
            yield Problem("fewer-ranks", self.path, reason, is_warning=True)
        for key, file in (({"model": self.usual_weights} if self.usual_weights else {}) | self._plain_files).items():
            if key.startswith("model"):
                yield from file_problems(file, read_values=read_values, read=partial(self._problems_of_model, scope))
            else:
                yield from archive_problems(file, read_values=read_values)

    def _problems_of_model(self, scope: Scope, weights: Checkpoint, on_damage: OnDamage) -> Iterator[Problem]:
        if empty := weight_checks.placeholders(weights):
            reason = f"it has empty ZeRO-3 placeholders for weights, such as {some_of(empty, 2)}."
            way_on = " DeepSpeed's own files have them. For a folder of real weights, run safeckpt export."
            is_warning = bool(self.engines)
            yield Problem("empty-weights", weights.name, reason + way_on * is_warning, is_warning=is_warning)
        for problem in weight_checks.nan_problems(weights, on_damage) if scope.depth is Depth.BYTES else ():
            yield problem._replace(is_warning=scope.purpose is not Purpose.RESUME)
        if prefixes := weight_checks.wrapper_prefixes(list(weights.structure.by_label(weights.root))):
            reason = (
                f"its keys have the wrapper prefix {some_of(prefixes)}. safeckpt loads them, and other code skips "
                f"them. For that, run safeckpt convert --strip-prefix {prefixes[0]}"
            )
            yield Problem("wrapper-prefix", weights.name, reason, is_warning=True)

    def warnings(self, scope: Scope) -> Iterator[Problem]:
        if self._is_our_state:
            yield from super().warnings(scope)
        elif "optimizer" not in self.files and not self.engines:
            yield weight_checks.no_optimizer(self.path)

    def _entries_of_previous(self) -> list[str]:
        """Those of the checkpoint before this one in its run, which show what this one should hold."""
        root, name = fs.parent(path := fs.absolute(self.path)), os.path.basename(path)
        stem = name.rstrip("0123456789")
        matches = (re.fullmatch(rf"{re.escape(stem)}([0-9]+)", other) for other in fs.names_in(root) if stem != name)
        earlier = [(int(match[1]), match[0]) for match in matches if match and int(match[1]) < int(name[len(stem) :])]
        previous = fs.join(root, max(earlier)[1]) if earlier else ""
        return list(type(self)(Listing(previous)).files) if previous and fs.is_folder(previous) else []


def _first_names(engines: Checkpoint) -> dict[str, str]:
    """For each of the model's names, also as PEFT's file spells it, the first that its tensor has."""
    structure, firsts = engines.structure, dict[str, str]()
    weights = structure.children(structure.by_label(engines.root).get("model"))
    names = {label: firsts.setdefault(repr(node), label) for label, _, node in weights if structure.is_tensor(node)}
    return {_ADAPTERS_NAME.sub("", label): first for label, first in names.items()} | names


def _has_no_weights(checkpoint: Checkpoint) -> bool:
    """As the Trainer leaves it under ZeRO-3."""
    return not checkpoint.entries or bool(weight_checks.placeholders(checkpoint))


def _reads_files(scope: Scope) -> bool:
    """The first rank reads them all."""
    return scope.depth in (Depth.HEADERS, Depth.BYTES) and not scope.share.start
