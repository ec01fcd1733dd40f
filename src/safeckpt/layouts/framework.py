"""What the Trainer's and Accelerate's own checkpoints share: weights, a pickle for each other entry, no manifest."""

import os
import re
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property, partial

from safeckpt.errors import RESTORE, Problem, UnsafePickleError, some_of
from safeckpt.format.index import ADAPTER_WEIGHTS
from safeckpt.format.manifest import MANIFEST
from safeckpt.format.structure import Structure
from safeckpt.format.tree import Node
from safeckpt.layouts.base import Depth, Listing, Purpose, Scope, View
from safeckpt.layouts.files import weight_checks
from safeckpt.layouts.files.checks import archive_problems, file_problems, unchecked
from safeckpt.layouts.files.opener import Opener, Wanted
from safeckpt.layouts.huggingface import WeightsFolder
from safeckpt.runtime.switches import as_is_advice, is_taken_as_is
from safeckpt.storage import fs
from safeckpt.tensorio.read.checkpoint import Checkpoint, OnDamage, combined

# training_args.bin and Accelerate's sampler.bin are left out: they are pickled objects, not state.
_STATE_FILE = re.compile(
    r"(?P<key>(optimizer|scheduler|scaler|rng_state|random_states|custom_checkpoint|dl_state_dict)(_\d+)?)"
    r"\.(pt|pth|bin|pkl)"
)
# Accelerate's second and later models. Safetensors comes last, so that it wins.
_FURTHER_MODELS = (re.compile(r"pytorch_(?P<key>model_\d+)\.bin"), re.compile(r"(?P<key>model_\d+)\.safetensors"))
_INCOMPLETE = "checkpoint-is-incomplete.txt"
# DeepSpeed and FSDP keep the state in files and folders that start like this.
_SHARDED = ("global_step", "pytorch_model_fsdp", "zero_to_fp32.py")
_RANDOM = ("rng_state", "random_states")


def refuse_sharded_pickles(listing: Listing) -> None:
    if found := [name for name in listing.names if name.startswith(_SHARDED)]:
        raise UnsafePickleError(
            f"DeepSpeed or FSDP wrote {found[0]!r} in a layout of its own, which needs pickle and which safeckpt does "
            "not open.",
            path=listing.path,
            advice="Finish that run without safeckpt, or start a new one from its weights.",
        )


def _state_files(listing: Listing) -> dict[str, str]:
    """The names of those beside the weights, by entry. Empty for a folder that no framework has saved to."""
    names = listing.names
    files = {match["key"]: match[0] for match in map(_STATE_FILE.fullmatch, names) if match}
    models = {match["key"]: match[0] for model in _FURTHER_MODELS for match in map(model.fullmatch, names) if match}
    return models | files if files else {}


def outdated_by_a_save(folder: str) -> list[str]:
    """A framework would take the optimizer that it once saved in `folder` for that of the new weights."""
    return list(_state_files(Listing(folder)).values()) if fs.is_folder(folder) else []


class FrameworkCheckpoint(WeightsFolder):
    LAST_FILE: str
    """The framework writes it last, or as good as last."""
    WITHOUT_OPTIMIZER = ""
    """Another reason than a crash for the lack of an optimizer, for a message."""

    def __init__(self, listing: Listing) -> None:
        super().__init__(listing)
        self.is_training, self.is_finished = bool(_state_files(listing)), self.LAST_FILE in listing.names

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
    def _files(self) -> dict[str, str]:
        if not (names := _state_files(self.listing)):
            return {}
        # PEFT's place for an adapter that is not called `default`.
        adapters = (fs.join(self.path, name, ADAPTER_WEIGHTS) for name in self.listing.names)
        weights = self.usual_weights or next(filter(fs.is_file, adapters), None)
        return ({"model": weights} if weights else {}) | {key: fs.join(self.path, name) for key, name in names.items()}

    def open(self, opener: Opener, wanted: Wanted | None, view: View) -> Checkpoint:
        # Beside weights that safeckpt wrote, another tool's state files are from an earlier save.
        if not self.files or not (view.to_resume or (self.usual_weights and not self._has_our_weights())):
            return super().open(opener, wanted, view)
        members = {key: opener.file(file) for key, file in self.files.items() if wanted is None or wanted(key)}

        def make_root(_: Structure, roots: list[Node]) -> Node:
            nodes = dict(zip(members, roots, strict=True))
            return ["dict", *(part for key in self.files for part in (key, nodes.get(key)))]

        checkpoint = combined(self.path, "training folder", list(members.values()), make_root)
        checkpoint.folder, checkpoint.has_entry_files = self.path, True
        return checkpoint

    def problems(self, scope: Scope) -> Iterator[Problem]:
        read_values = scope.depth is Depth.BYTES
        if scope.purpose is Purpose.VERIFY:
            # Without the framework's own marks, it may be a script's folder that was never meant to hold more.
            is_frameworks = self._is_cut_off or (self.is_finished and self.is_training)
            files = list(self._files.values()) if is_frameworks or self.usual_weights else []
            yield from self._problems_of_files(files or [self._weights()], read_values)
            if not is_frameworks:
                return
        elif self._is_our_state:
            yield from super().problems(scope)
            return
        yield from self._missing_state(exact=scope.purpose is Purpose.RESUME)
        if scope.depth in (Depth.HEADERS, Depth.BYTES) and not scope.share.start:  # the first rank reads them all
            if scope.purpose is not Purpose.VERIFY:
                yield from self._problems_of_entries(scope)
            for path in self._sharded_files:
                if path.endswith((".pt", ".bin")):
                    yield from archive_problems(path, read_values=read_values)
                else:
                    yield unchecked(path, "it is in FSDP's own format, which has no checksums.")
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
        sharded = [path[len(self.path) :] for path in self._sharded_files]
        held = {*self.files, *(["model"] if sharded or self.usual_weights else [])}
        if any("optim" in name for name in sharded):
            held |= {"optimizer", "scheduler"}
        lacking = [key for key in self._required_entries(exact=exact) if key not in held]
        ranks = sorted(
            int(key.rpartition("_")[2] if key[-1].isdigit() else 0) for key in self.files if key.startswith(_RANDOM)
        )
        lacking += ["random"] * (exact and (not ranks or ranks[-1] >= len(ranks)))
        if 0 < sum(name.endswith("_optim_states.pt") for name in sharded) < len(ranks):
            lacking.append("optimizer")
        if lacking and ("model" in lacking or not is_taken_as_is(self.path)):
            cause = self.WITHOUT_OPTIMIZER * ("optimizer" in lacking)
            some = "some of " * bool(sharded or (ranks and "random" in lacking))
            reason = f"it lacks {some}the {some_of(lacking)} state, so it is incomplete{cause}."
            advice = "" if "model" in lacking or sharded else f"{RESTORE} {as_is_advice(self.path)}"
            yield Problem("no-optimizer" if "optimizer" in lacking else "missing-file", self.path, reason, advice)

    def _problems_of_entries(self, scope: Scope) -> Iterator[Problem]:
        read_values = scope.depth is Depth.BYTES
        before = self._entries_of_previous() if scope.warnings else []
        if lost := [key for key in before if key.startswith(_RANDOM) and key not in self.files]:
            reason = f"it lacks {some_of(lost, 3)}, unlike the one before. That is right only if the world size shrank."
            yield Problem("fewer-ranks", self.path, reason, is_warning=True)
        for key, file in (({"model": self.usual_weights} if self.usual_weights else {}) | self.files).items():
            if key.startswith("model"):
                yield from file_problems(file, read_values=read_values, read=partial(self._problems_of_model, scope))
            else:
                yield from archive_problems(file, read_values=read_values)

    def _problems_of_model(self, scope: Scope, weights: Checkpoint, on_damage: OnDamage) -> Iterator[Problem]:
        if empty := weight_checks.placeholders(weights):
            reason = f"it has empty ZeRO-3 placeholders for weights, such as {some_of(empty, 2)}."
            way_on = " DeepSpeed resumes from its own files. For real weights, run zero_to_fp32.py."
            is_warning = bool(self._sharded_files)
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
        elif "optimizer" not in self.files and not self._sharded_files:
            yield weight_checks.no_optimizer(self.path)

    def _entries_of_previous(self) -> list[str]:
        """Those of the checkpoint before this one in its run, which show what this one should hold."""
        root, name = fs.parent(path := fs.absolute(self.path)), os.path.basename(path)
        stem = name.rstrip("0123456789")
        matches = (re.fullmatch(rf"{re.escape(stem)}([0-9]+)", other) for other in fs.names_in(root) if stem != name)
        earlier = [(int(match[1]), match[0]) for match in matches if match and int(match[1]) < int(name[len(stem) :])]
        previous = fs.join(root, max(earlier)[1]) if earlier else ""
        return list(type(self)(Listing(previous)).files) if previous and fs.is_folder(previous) else []

    @cached_property
    def _sharded_files(self) -> list[str]:
        """Those in which DeepSpeed or FSDP keeps the state."""
        if not any(name.startswith(_SHARDED) for name in self.listing.names):
            return []
        starts = (*_SHARDED[:2], "optimizer_", "pytorch_model")
        tops = [fs.join(self.path, name) for name in self.listing.names if name.startswith(starts)]
        inner = [fs.join(top, name) for top in tops if fs.is_folder(top) for name in fs.files_in(top)]
        return sorted([*inner, *(top for top in tops if "_fsdp" in os.path.basename(top) and fs.is_file(top))])
