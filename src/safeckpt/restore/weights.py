"""Planning the load of a module's weights, or of a dict of tensors."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.in_place_update import addresses_of
from safeckpt.core.internals import offloading
from safeckpt.core.tensors.devices import Placement
from safeckpt.errors import MismatchError, damaged, some_of
from safeckpt.format.structure import joined
from safeckpt.format.tree import Node, tag_of
from safeckpt.pretrained import conversion
from safeckpt.restore import trial_load
from safeckpt.restore.fit import Ties, holds_plain_values, materialize, misfit
from safeckpt.restore.keys import KeyMatch, likely_cause, other_parametrization
from safeckpt.restore.locating import Subtree
from safeckpt.restore.own_state import OwnState
from safeckpt.restore.plan import Plan, called
from safeckpt.restore.postcheck import PARTLY_WRITTEN
from safeckpt.restore.quantized_weights import PackedWeights
from safeckpt.restore.weights_check import WeightsCheck
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.materialize import build


class Weights:
    """What a target expects. `model` is None for a dict of tensors."""

    def __init__(
        self, model: nn.Module | None, expected: Mapping[str, Any], capture: Callable[[], Mapping[str, Any]]
    ) -> None:
        """`capture` gives `expected` anew, as a save would get it."""
        self.model = model
        self.capture = capture
        self.expected = expected
        self.live: dict[str, Tensor] = dict(expected) if model is None else {}
        """Every parameter and buffer, also those that no state dict holds."""
        for prefix, module in () if model is None else model.named_modules(remove_duplicate=False):
            self.live |= {joined(prefix, name): tensor for name, tensor in internals.own_tensors(module).items()}
        self.ties = Ties(self.live)
        self.is_pretrained = model is not None and conversion.is_pretrained(model)

    def match(self, labels: Mapping[str, Node]) -> KeyMatch:
        def last_resort(key: str) -> str:
            return conversion.live_key(self.model, key, self.expected) if self.is_pretrained else key

        return KeyMatch(labels, self.expected, last_resort)

    def fit(self, checkpoint: Checkpoint, node: Node) -> tuple[int, int]:
        """How many of the target's tensors a saved dict has in their shapes, and how many at all."""
        labels = checkpoint.structure.by_label(node)
        found = {name: labels[key] for key, name in self.match(labels).names.items() if name in self.expected}
        shaped = set()
        for name, child in found.items():
            layout, tensor = checkpoint.structure.layout(child), self.live.get(name)
            if layout and tensor is not None and holds_plain_values(tensor) and layout[1] == tensor.shape:
                shaped.add(self.ties.home(name))
        return len(shaped), len(set(map(self.ties.home, found)))


class WeightsLoad:
    """One saved dict against one target. Making it changes nothing."""

    def __init__(
        self, weights: Weights, checkpoint: Checkpoint, subtree: Subtree, computed: Mapping[str, Tensor] | None = None
    ) -> None:
        """`computed` has values for buffers that no file holds, should they be on the meta device."""
        self._weights = weights
        self._checkpoint = checkpoint
        self._subtree = subtree
        self._computed = computed or {}
        labels = checkpoint.structure.by_label(subtree.node)
        self._match = weights.match(labels)
        self.saved = {name: labels[key] for key, name in self._match.names.items()}
        self._guessed = {name for key, name in self._match.names.items() if key in checkpoint.guessed_ties}
        self.ignored: list[str] = []
        self._spared: set[str] = set()
        self.other_heads: dict[str, Node] = {}
        if weights.is_pretrained:
            self._spare_by_design(labels)
            self._follow_offloaded_ties()
        self._packed = PackedWeights(weights.model, weights.live, checkpoint, self.saved)
        self._apart = self._packed.keys_among([*self.saved, *weights.expected])
        self.saved = {name: node for name, node in self.saved.items() if name not in self._apart}
        self._misfits = {
            name: reason
            for name, node in self.saved.items()
            if name in weights.expected and name in weights.live
            if (reason := misfit(checkpoint, node, weights.live[name]))
        }
        self._misfits = self._packed.misfits | self._misfits
        fitting = {name: node for name, node in self.saved.items() if name not in self._misfits}
        self._settled = weights.ties.settle(checkpoint, fitting, self._guessed)
        for name in self._guessed.intersection(self._settled.covered):
            self._misfits.pop(name, None)
        supplied = {*self.saved, *self._settled.covered, *self._spared, *self._apart}
        self.missing = [name for name in weights.expected if name not in supplied]
        # Metadata may only look like a record of a tie.
        self.saved = {k: v for k, v in self.saved.items() if k in weights.expected or k not in self._guessed}
        self.unexpected = [name for name in self.saved if name not in weights.expected]
        self._before, self._hooked = trial_load.hooked_modules(weights.model) if weights.model is not None else ({}, {})
        self._versions = self._read_versions()
        self._fixed: set[str] = set()
        self._try_load_hooks()

    def _follow_offloaded_ties(self) -> None:
        """Offloading unties weights, of which a Hub file has only one."""
        live = self._weights.live
        if any(map(offloading.is_stored, live.values())):
            ties = conversion.declared_ties(self._weights.model)
            self.saved = {
                name: self.saved[source] for name, source in ties.items() if source in self.saved
            } | self.saved

    def _spare_by_design(self, labels: Mapping[str, Node]) -> None:
        model, expected = self._weights.model, self._weights.expected
        self._spared = {name for name in expected if name not in self.saved and conversion.may_lack(model, name)}
        extra = [name for name in self.saved if name not in expected]
        spare = conversion.obsolete_keys(model, extra)
        # What safeckpt saved from a live model is a run to resume, and none of it is spare.
        if self._checkpoint.format != "safeckpt" or self._checkpoint.structure.versions(self._subtree.node) is None:
            heads = conversion.other_heads(model, [name for name in extra if name not in spare], list(labels))
            self.other_heads = {name: self.saved[name] for name in heads}
            spare.update(self.other_heads)
        self.ignored = [name for name in extra if name in spare]
        self.saved = {name: node for name, node in self.saved.items() if name not in spare}

    def _read_versions(self) -> dict[str, Any] | None:
        node, model = self._checkpoint.structure.versions(self._subtree.node), self._weights.model
        if node is None or model is None or not self._hooked:
            return None
        modules = [name for name, _ in model.named_modules(remove_duplicate=False)]
        versions = build(self._checkpoint, {"": node})[""]
        if not all(isinstance(name, str) for name in versions):
            raise damaged(self._checkpoint.name, "its list of modules is not valid.")
        return self._match.versions(versions, modules)

    def _try_load_hooks(self) -> None:
        """Where a module's own code might fix what differs, let it try on a copy, and take its word."""
        differing: dict[str | None, set[str]] = defaultdict(set)
        for name in (*self.missing, *self.unexpected, *self._misfits):
            differing[trial_load.outermost(self._hooked, name)].add(name)
        self._failed_trials: list[str] = []
        for scope, names in differing.items():
            if scope is None:
                continue
            inside = {k: v for k, v in self.saved.items() if trial_load.outermost(self._hooked, k) == scope}
            values = build(self._checkpoint, inside)
            try:
                missing, unexpected = trial_load.try_on_copy(self._hooked[scope], scope, values, self._versions)
            except Exception as error:  # the differences stand, and the error goes into the report with them
                if names.isdisjoint(self._misfits):
                    self._failed_trials.append(f"The load hooks of {called(scope)} raised {error!r}.")
                continue
            excused = {*self._settled.covered, *self._spared, *self._apart}
            self._fixed |= names
            self.missing = [k for k in self.missing if k not in names] + [k for k in missing if k not in excused]
            self.unexpected = [k for k in self.unexpected if k not in names] + unexpected
            # torch itself checks shapes only, so a clash of dtypes stands.
            self._misfits = {k: why for k, why in self._misfits.items() if k not in names or "shape" not in why}

    @property
    def unfilled_meta(self) -> list[str]:
        """Tensors on the meta device that no state dict holds, or that the model allows a file to lack."""
        weights, settled = self._weights, self._settled
        return [
            name
            for name, tensor in weights.live.items()
            if tensor.is_meta and name not in settled.covered and name not in self._computed and name not in self._apart
            if name not in weights.expected or name in self._spared
        ]

    def add_to(self, plan: Plan, path: str) -> None:
        def named(names: list[str]) -> list[str]:
            return [joined(path, name) for name in names]

        plan.report.missing.extend(named(self.missing))
        plan.report.unexpected.extend(named(self.unexpected))
        plan.report.ignored.extend(named(self.ignored))
        plan.problems += [f"{joined(path, name)!r} {reason}." for name, reason in self._misfits.items()]
        plan.problems += self._failed_trials
        plan.problems += [
            f"The target ties {joined(path, name)!r} to {joined(path, source)!r}, and the checkpoint has different "
            "values for them. Untie them in the target."
            for source, name in self._settled.conflicts
        ]
        if unfilled := named(self.unfilled_meta):
            plan.report.missing.extend(unfilled)
            plan.hints.append(
                f"{some_of(unfilled)} would stay on the meta device: no state dict holds such buffers. Build the "
                "model under accelerate.init_empty_weights(), which keeps buffers real."
            )
        if self._weights.expected and not self._apart and len(self.saved) <= len(self.unexpected):
            plan.problems.append(f"No key matches, so nothing would be loaded into {called(path)}.")
        if hint := other_parametrization(self.missing, self.unexpected):
            plan.hints.append(hint)
            plan.is_lenience_safe = False
        elif hint := likely_cause(self.missing, self.unexpected, self._subtree.path):
            plan.hints.append(hint)
        if not plan.problems:
            self._schedule(plan, path)

    def _schedule(self, plan: Plan, path: str) -> None:
        weights, structure = self._weights, self._checkpoint.structure
        streamed: dict[str, int] = {}
        tensors: dict[str, Node] = {}
        others: dict[str, Node] = {}
        for name, node in self.saved.items():
            own_code = trial_load.outermost(self._before, name) is not None
            if not own_code and (name in self._settled.covered or name not in weights.expected):
                continue
            data, target = structure.data(node), weights.live.get(name)
            if not own_code and tag_of(data) == "tensor" and target is not None and _takes_a_stream(target):
                streamed[name] = data[1]
            elif name not in self._guessed or name not in self._settled.covered:
                (others if target is None else tensors)[name] = node
        # Extra state may hold live objects, unless it has been through transformers' converter.
        own = {name: weights.expected.get(name) for name in others if self._checkpoint is plan.checkpoint}
        extra = OwnState(
            plan, own, Subtree(["dict", *chain(*((name, others[name]) for name in own))], self._subtree.path), path, []
        )
        values = build(self._checkpoint, tensors) | extra.value
        values |= build(
            self._checkpoint, {name: node for name, node in others.items() if name not in own}, plan.placement
        )

        check = WeightsCheck(weights.model, weights.expected, weights.live, weights.capture, path)

        def prepare() -> None:
            self._materialize(plan.placement)
            self._packed.prepare(plan)
            for name in (*streamed, *(weights.live if values else ())):
                if name in self.saved or (name in weights.expected and self._hooked):
                    offloading.open_for_writing(weights.live[name])
            receivers = {name: weights.live[name].detach() for name in streamed}
            for name, entry in streamed.items():
                plan.stream(self._checkpoint, entry, receivers[name])
            handed = {
                name: value for name, value in values.items() if name in weights.expected and name not in self._fixed
            }
            # Code of the model's own, or of whatever else is being loaded, may give it other tensors.
            is_left_alone = len(plan.completions) == 1 and not (values or self._hooked)
            check.expect(receivers, handed | self._packed.values, extra.were_live, is_left_alone=is_left_alone)

        def complete() -> None:
            self._packed.complete()
            missing = extra.give_to(
                None, lambda state: self._complete(values | state, [*streamed, *self._settled.covered], plan.strict)
            )
            plan.report.missing.extend(joined(path, name) for name in missing)
            check.excuse(missing)

        plan.claims.append(lambda: addresses_of(weights.live.values()))
        plan.preparations.append(prepare)
        plan.completions.append(complete)
        plan.checks.append(check)

    def _materialize(self, placement: Placement) -> None:
        weights, structure = self._weights, self._checkpoint.structure
        left = {weights.ties.home(name) for name in (*self.missing, *self.unfilled_meta, *self._apart)}
        wanted = {
            k: tensor for k, tensor in weights.live.items() if tensor.is_meta and weights.ties.home(k) not in left
        }
        if not wanted:
            return
        anywhere = sorted(structure.entries_under(self.saved.values()))

        def device_of(name: str) -> torch.device:
            entries = list(structure.entries_under([self.saved.get(self._settled.covered.get(name, name))])) or anywhere
            saved_from = self._checkpoint.entries[entries[0]].device if entries else "cpu"
            return placement.device(saved_from, weights.live[name].dtype)

        # A load hook may count on the present value of what the file lacks, as BatchNorm's does.
        unsaved = [name for name in wanted if name not in self.saved and name not in self._settled.covered]
        initial = {name: self._computed.get(name, torch.zeros((), device="cpu")) for name in unsaved}
        materialize(wanted, weights.ties, device_of, initial)

    def _complete(self, values: dict[str, Any], in_place: list[str], strict: bool) -> list[str]:
        """Returns the keys that the model's own hooks have taken out."""
        weights = self._weights
        if weights.model is None:
            for name, value in values.items():
                target = weights.live[name].detach()
                target.copy_(value if target.dim() else value.reshape(()))
            return []
        if not values and not self._hooked:
            return []
        # Copying a tensor onto itself is free, and lets torch run the hooks and set the extra state.
        own = {name: weights.live[name].detach() for name in in_place if name in weights.expected}
        state = trial_load.as_state_dict(own | values, self._versions)
        missing, unexpected = trial_load.load_leniently(weights.model, state)
        surprises = {*missing, *unexpected} - {*self.missing, *self.unexpected, *self._spared, *self._settled.covered}
        surprises -= self._apart
        if surprises and strict:
            raise MismatchError(
                f"the model's own load hooks left {some_of(sorted(surprises))} unmatched. {PARTLY_WRITTEN}",
                path=self._checkpoint.name,
            )
        return [name for name in missing if name in surprises]


def _takes_a_stream(target: Tensor) -> bool:
    """Plain tensors do, and so do the stand-ins that a backend written in Python has for them."""
    if nn.parameter.is_lazy(target) or hasattr(target, "__tensor_flatten__"):
        return False
    return target.layout is torch.strided and not target.is_quantized and not target.is_nested
