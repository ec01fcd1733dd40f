"""Loading one checkpoint, of any layout, into live state on every rank."""

import contextlib
import math
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from safeckpt.core.parallel.modules import drop_engines_gradients
from safeckpt.core.parallel.optimizers import is_optimizer
from safeckpt.core.parallel.pipeline import modules_of, stages_in
from safeckpt.core.rng import GlobalRandomState
from safeckpt.core.state_index import StateIndex
from safeckpt.core.tensors.devices import Placement, local_device
from safeckpt.distributed.buckets import restore_buckets
from safeckpt.distributed.pipeline.loading import names_in_stages
from safeckpt.distributed.ranks import Ranks
from safeckpt.errors import CorruptCheckpointError, MismatchError, Problem, damaged, some_of
from safeckpt.format.entries import HOST
from safeckpt.format.manifest import BASE, BUCKETS, BUFFERS, CHANGED, OWN_ENTRIES, RNG, STAGES, Manifest
from safeckpt.layouts import random_states
from safeckpt.layouts.base import Layout, View
from safeckpt.layouts.detect import detect
from safeckpt.layouts.native import check_file
from safeckpt.layouts.opening import open_checkpoint
from safeckpt.restore.plan import Plan
from safeckpt.restore.postcheck import PARTLY_WRITTEN
from safeckpt.restore.round_robin import with_true_order
from safeckpt.restore.shape_inference import undo_shape_inference
from safeckpt.restore.targets import is_live, plan_entries
from safeckpt.runtime import collector
from safeckpt.runtime.log import logger
from safeckpt.runtime.progress import shown
from safeckpt.runtime.switches import as_is_advice, is_taken_as_is
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.materialize import build
from safeckpt.training import frozen_base
from safeckpt.training.request import MODEL, implied_by_engines

CALL = "resume()"


@dataclass(eq=False)
class Load:
    path: str
    state: Mapping[str, Any]
    ranks: Ranks
    beside: Mapping[str, nn.Module] = field(default_factory=dict)
    """Modules that are loaded already, or the wrappers of those in `state`."""
    verify_all: bool = False
    """Whether to check also every file and entry that `state` has no use for."""
    verify_unused: bool = False
    """Whether to check also the unused tensors of the files that it opens, such as a tie's second name."""
    strict: bool = True
    to_train: bool = False
    """For a model whose optimizer is loaded later."""
    was_touched: bool = False
    """Whether an earlier load has written to the state or beside it."""
    with_engine_state: bool = True
    """Whether a DeepSpeed engine stands for its optimizer and its scheduler too."""

    def __post_init__(self) -> None:
        self._implied = implied_by_engines(self.state) if self.with_engine_state else {}
        self._warnings, self.touched = list[str](), False
        self.framework_random_state: Mapping[str, Any] = {}

    def attempt(self, progress: bool | None) -> Problem | None:
        """Load all but the random state, or say why the checkpoint is not valid. Any other failure raises on all."""
        self._names_in_stages = names_in_stages(state_index := StateIndex(self.state), self.ranks, CALL)
        self._layers = state_index.layers_digest()
        with (
            contextlib.ExitStack() as self._files,
            shown("Loading", self.path, progress),
            collector.paused(state_index.rows_of_stages),
        ):
            # No rank writes to its state before all have found that it fits, nor completes it before all have read.
            for phase in (self._plan_it, self._read):
                self.touched |= phase == self._read
                if problem := first_of(self.ranks.run_on_all(CALL, partial(_damage_found_by, phase))):
                    return problem
            self.ranks.run_on_all(CALL, self._plan.complete)
            self.ranks.run_on_all(CALL, self._finish)
        return None

    def run(self, progress: bool | None) -> "Load":
        if (problem := self.attempt(progress)) is not None:
            raise problem.error("Use an earlier checkpoint.", *[PARTLY_WRITTEN] * self.touched)
        return self

    def _plan_it(self) -> None:
        layout = detect(self.path)
        self.manifest, self._sharded_entries = layout.manifest, layout.sharded_entries
        checkpoint = self._open_third_party(layout) if self.manifest is None else self._open_ours(self.manifest)
        self._plan = plan = Plan(with_true_order(checkpoint), Placement(None), self._files, strict=self.strict)
        plan.prefers_masters, plan.is_resume, plan.names_in_stages = self.to_train, True, self._names_in_stages
        saved, model = checkpoint.structure.by_label(checkpoint.root), self.state.get(MODEL)
        changed = checkpoint.structure.by_label(saved.get(CHANGED) if model is not None else None)
        self._target = {**self.state, **self._implied}
        lacking = [key for key in self._target if key not in saved and not key.startswith(MODEL)]
        if lacking and is_taken_as_is(self.path):
            self._target = {key: value for key, value in self._target.items() if key not in lacking}
            self._warnings.append(f"it has no {some_of(lacking)}, so training goes on with that as it was built.")
        elif lacking:
            plan.hints.append(as_is_advice(self.path))
        if STAGES in saved and not self._layers and self.ranks.count > 1:
            plan.hints.append("If this run is a pipeline too, put its stages in the state in place of their modules.")
        plan_entries(plan, self._target, self.beside)
        if not isinstance(self.state, MutableMapping):
            fixed = [key for key, value in self.state.items() if not is_live(value)]
            plan.problems += [f"{key!r} cannot be replaced in a state that is read-only. Use a dict." for key in fixed]
        weights = checkpoint.structure.by_label(saved.get(MODEL))
        plan.problems += frozen_base.problems_with(model, self._own.get(BASE, {}), weights, changed)
        if self.ranks.rank == 0 and frozen_base.is_cut_anew(model, self._own.get(BASE, {})):
            logger.warning(
                "%s: the base model is sharded in another way now, so it cannot be checked against the one that the "
                "adapter was trained on.",
                self.path,
            )
        plan.check(
            lenient_way="To start a new run from part of it, use load_into and another folder.",
            is_untouched=not self.was_touched,
        )

    def _is_wanted(self, entry: str) -> bool:
        may_hold_masters = self.to_train and entry in self._sharded_entries
        return self.verify_all or may_hold_masters or entry in (*self.state, *self._implied, *self.beside, *OWN_ENTRIES)

    def _open_ours(self, manifest: Manifest) -> Checkpoint:
        view = View(self.ranks.rank, own_entries=True, checkers=self.ranks.count)
        checkpoint = self._files.enter_context(open_checkpoint(self.path, wanted=self._is_wanted, view=view))
        if manifest.ranks != self.ranks.count:
            self._allow_other_rank_count(manifest)
        is_known = self.ranks.rank in manifest.ranks_here
        if not is_known and manifest.ranks == self.ranks.count:
            self._warnings.append("this copy is another node's, so random numbers will differ from an unbroken run's.")
        # A new rank keeps the random state that it has, or two ranks would draw the same numbers.
        nodes = checkpoint.structure.by_label(checkpoint.root)
        self._own = build(
            checkpoint,
            {key: nodes[key] for key in ((RNG, BUFFERS, BUCKETS, BASE) if is_known else [BASE]) if key in nodes},
        )
        layers = build(checkpoint, {STAGES: nodes[STAGES]})[STAGES] if STAGES in nodes else []
        if self._layers != (layers[self.ranks.rank] if self.ranks.rank < len(layers) else ""):
            self._allow_other_stages(checkpoint, manifest)
        unused = [key for key in manifest.entries if key not in (*self.state, *self._implied, *OWN_ENTRIES)]
        if unused and self.verify_all and self.ranks.rank == 0:
            self._warnings.append(f"it holds {some_of(unused)}, which the state lacks, so that is not restored.")
        return checkpoint

    def _open_third_party(self, layout: Layout) -> Checkpoint:
        view = View(self.ranks.rank, to_resume=True)
        rng = random_states.entry_of(layout.files, self.ranks.rank, self.ranks.count)
        checkpoint = self._files.enter_context(
            open_checkpoint(self.path, wanted=lambda entry: entry == rng or self._is_wanted(entry), view=view)
        )
        self._own = {}
        if rng is None:
            self._warnings.append(f"it has no random state for rank {self.ranks.rank}, so the resume is not exact.")
        else:
            node = checkpoint.structure.by_label(checkpoint.root)[rng]
            self.framework_random_state = build(checkpoint, {rng: node}, Placement("cpu"))[rng]
            try:
                self._own[RNG] = random_states.from_stock(self.framework_random_state, local_device())
            except (LookupError, TypeError) as error:
                raise damaged(layout.files[rng], f"this is not a valid random state ({error!r}).") from error
        return checkpoint

    def _allow_other_rank_count(self, manifest: Manifest) -> None:
        change = f"it was saved by {manifest.ranks} ranks, and this run has {self.ranks.count}"
        state = {**self.state, **self._implied}
        own = [key for key, files in manifest.entries.items() if len(files) > 1 and key in state]
        if parted := [key for key in own if _is_model_or_optimizer(state[key])]:
            raise MismatchError(
                f"{change}. Each rank had its own {some_of(parted)}, so resume on {manifest.ranks} ranks.",
                path=self.path,
            )
        shared = f" A new rank takes rank 0's {some_of(own)}." if own and manifest.ranks < self.ranks.count else ""
        if self.ranks.rank == 0:
            self._warnings.append(f"{change}, so random numbers and batches will differ from the first run's.{shared}")

    def _allow_other_stages(self, checkpoint: Checkpoint, manifest: Manifest) -> None:
        """An entry that each rank saved for itself may belong to the layers that it had, as their average does."""
        structure, change = checkpoint.structure, "the ranks had other stages of a pipeline when it was saved"
        own = [key for key, files in manifest.entries.items() if len(files) > 1 and key in self.state]

        def holds_weights(key: str) -> bool:
            entries = map(checkpoint.entries.__getitem__, structure.entries_under([structure.subtree(key)]))
            return any("float" in each.dtype and math.prod(each.shape) > 1 and each.device != HOST for each in entries)

        if parted := list(filter(holds_weights, own)):
            raise MismatchError(
                f"{change}. Each rank had its own {some_of(parted)}, so resume with the same stages, or leave that "
                "out of the state.",
                path=self.path,
            )
        if own:
            self._warnings.append(
                f"{change}. Each rank takes the {some_of(own)} of the rank with its number, or rank 0's."
            )

    def _read(self) -> None:
        if self.verify_all and self.manifest is not None and self.ranks.rank == 0:
            of_absent_ranks = {
                each
                for files in self.manifest.entries.values()
                for rank, name in files.items()
                if int(rank) >= self.ranks.count
                for each in self.manifest.holding(name)
            }
            for name in (*self.manifest.side_files, *sorted(of_absent_ranks)):
                check_file(self._plan.checkpoint.name, self.manifest, name)
        # One without a manifest was checked whole when it was chosen.
        self._plan.read(check_the_rest=(self.verify_all or self.verify_unused) and self.manifest is not None)

    def _finish(self) -> None:
        self._plan.confirm()
        del self._plan  # it holds what was handed over, which a loader may have copied
        if BUFFERS in self._own:
            _restore_buffers(self._state_index().buffers(), self._own[BUFFERS])
        if isinstance(self.state, MutableMapping):
            self.state.update(
                {key: new for key, old in self.state.items() if (new := self._target.get(key, old)) is not old}
            )

    def _state_index(self) -> StateIndex:
        return StateIndex({**self.state, **self.beside})

    def ready_for_training(self) -> None:
        """What only a run that goes on needs, short of the random state. DDP's own group takes part."""
        state_index = self._state_index()
        if self.manifest is not None and self.manifest.ranks == self.ranks.count:
            stages = [str(numbers) for numbers in self.ranks.exchange(CALL, state_index.stage_numbers or None)]
            orders = self.ranks.distinct(CALL, stages, self._own.get(BUCKETS))[stages[self.ranks.rank]]
            restore_buckets(state_index.modules, orders or {})
        if self.manifest is None or self.manifest.step:
            for stage in (stage for _, value in state_index.pipelines for stage in stages_in(value)):
                undo_shape_inference(stage)
        for parameter in state_index.parameters:  # any that are left belong to the run that was given up
            parameter.grad = None
        for _, module in state_index.modules:
            drop_engines_gradients(module)
        for warning in self._warnings:
            logger.warning("%s: %s", self.path, warning)
        logger.info("Resumed from %s.", self.path)

    def restore_random_state(self) -> None:
        if RNG in self._own:
            GlobalRandomState().load_state_dict(self._own[RNG])


def _is_model_or_optimizer(value: Any) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return any(modules_of(each) or is_optimizer(each) for each in items)


def first_of(problems: list[Any]) -> Problem | None:
    """Of those that the ranks have exchanged, which come back as lists."""
    return next((Problem(*fields) for fields in problems if fields), None)


def _damage_found_by(phase: Callable[[], None]) -> Problem | None:
    try:
        phase()
    except CorruptCheckpointError as error:
        return error.problem
    return None


def _restore_buffers(buffers: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """This rank's own values go over those that came with the weights."""
    for name in buffers.keys() & saved.keys():
        buffers[name].detach().copy_(saved[name])
