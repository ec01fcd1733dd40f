"""DeepSpeed's checkpoints, stages 0 to 3, as the state that safeckpt would have saved of the same engine."""

import copy
from collections import defaultdict
from functools import cached_property
from typing import Any

from safeckpt.core.computed import Cast, values_of
from safeckpt.core.parallel.masters import SAMPLED, likeness
from safeckpt.core.parallel.zero import CHECKED, COUNTERS, LOSS_SCALE, MASTERS, SCALER_FIELDS
from safeckpt.errors import damaged
from safeckpt.format.deferred import Deferred, NamedState, Unreadable
from safeckpt.format.keys import without_wrappers
from safeckpt.format.strides import checked_sizes
from safeckpt.layouts.engines.archives import (
    Archives,
    as_expected,
    as_number,
    missing,
    of_another_step,
    require_one_step,
)
from safeckpt.layouts.engines.names import ZERO_FILE, EngineFiles, not_read
from safeckpt.layouts.engines.zero_partitions import FlatGroup
from safeckpt.layouts.files.opener import Wanted
from safeckpt.layouts.torch_save.stored import Joined, StoredTensor
from safeckpt.runtime.log import logger
from safeckpt.storage import fs

# The rest of a model file is the caller's `client_state`.
_ENGINES_KEYS = {
    *("module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"),
    *("shared_params", "lr_scheduler", "data_sampler", "random_ltd", "skipped_steps", "global_samples"),
    *("sparse_tensor_module_names", "csr_tensor_module_names", "dp_world_size", "mp_world_size", "ds_config"),
    *("ds_version", "checkpoint_parallel_dimensions", "universal_checkpoint_info"),
}
_SAMPLES_OF_A_RANK = 3
_OWN_WAY = "Resume it with DeepSpeed itself."


def read_zero(files: EngineFiles, archives: Archives, wanted: Wanted, *, is_check: bool) -> dict[str, Any]:
    """People delete all of the optimizer's files to save room. That is a fault only to a check."""
    if variant := files.unread_variant:
        raise variant
    with as_expected(files.folder, "DeepSpeed"):
        return _Zero(files, archives).state(wanted, is_check)


class _Zero:
    def __init__(self, files: EngineFiles, archives: Archives) -> None:
        self._files, self._archives = files, archives
        self._matches = list(filter(None, map(ZERO_FILE.fullmatch, files.names)))
        self._is_stage_3 = any(match["rank"] and match["part"] == "model" for match in self._matches)
        self._path = self._path_of("model", 0 if self._is_stage_3 else None)
        self._saved: dict[str, Any] = archives.value(self._path)
        self._config = config if type(config := self._saved.get("ds_config")) is dict else {}
        self._options = options if type(options := self._config.get("zero_optimization")) is dict else {}
        if self._options.get("mics_shard_size", 0) > 0:
            raise not_read(files.folder, "DeepSpeed wrote it with MiCS")
        if self._saved["module"] is None or self._saved.get("mp_world_size", 1) > 1:
            raise not_read(files.folder, "DeepSpeed wrote it with its tensor or pipeline parallelism")

    def _path_of(self, part: str, rank: int | None) -> str:
        own = (match for match in self._matches if match["part"] == part)
        names = [match[0] for match in own if (match["rank"] and int(match["rank"])) == rank]
        if len(names) > 1:
            raise of_another_step(fs.join(self._files.folder, names[0]), f"{names[1]} is there too, for the same rank")
        if not names:
            error = missing(self._missing(part, rank))
            is_spare = part == "optim" and not self._is_stage_3
            raise error.with_note("For the weights alone, pass keys='model' or entry='model'.") if is_spare else error
        return fs.join(self._files.folder, names[0])

    def _missing(self, part: str, rank: int | None) -> str:
        is_bf16 = part == "optim" and (self._config.get("bf16") or {}).get("enabled") is True
        prefix = "" if rank is None else f"{'bf16_' * is_bf16}zero_pp_rank_{rank}_"
        return fs.join(self._files.folder, f"{prefix}mp_rank_00_{part}_states.pt")

    def _paths_of(self, part: str, count: int) -> list[str]:
        for match in self._matches:
            if match["part"] == part and match["rank"] and int(match["rank"]) >= count:
                raise of_another_step(fs.join(self._files.folder, match[0]), f"they were saved by {count} ranks")
        return [self._path_of(part, rank) for rank in range(count)]

    def state(self, wanted: Wanted, is_check: bool) -> dict[str, Any]:
        saved, suffix, (model, optimizer) = self._saved, self._files.key, self._files.entries
        is_stripped = self._is_partitioned and not is_check and all(each["part"] == "model" for each in self._matches)
        state: dict[str, Any]
        if not self._is_stage_3:
            state = {model: self._without_frozen_ties(saved["module"])}
        else:
            state = {model: None if is_stripped and not wanted(model) else self._joined_model()}
        if is_stripped and wanted(optimizer):
            logger.warning("%s is missing, as are all the optimizer's files.", self._missing("optim", 0))
        elif self._is_partitioned or saved.get("optimizer") is not None:
            read = self._joined_optimizer if self._is_partitioned else self._whole_optimizer
            state[optimizer] = read() if wanted(optimizer) else None
        if saved.get("lr_scheduler") is not None:
            state[f"scheduler{suffix}"] = saved["lr_scheduler"]
        # A folder with this one file has always loaded as that file does.
        is_lone = self._files.is_lone
        for key in (key for key in saved if (is_lone and key not in state) or key not in _ENGINES_KEYS):
            state[f"client_{key}" if key in state else key] = state[model] if key == "module" else saved[key]
        return state

    @property
    def _is_partitioned(self) -> bool:
        return self._saved.get("param_shapes") is not None

    @cached_property
    def _ranks(self) -> dict[str, dict[str, Any]]:
        """What ZeRO's optimizer saved on each, by its file."""
        first = self._archives.value(path := self._path_of("optim", 0))["optimizer_state_dict"]
        counts = set(count) if type(count := first["partition_count"]) is list else {count}
        if len(counts) != 1 or "ds_zero_partition_groups" in first:
            raise not_read(path, "DeepSpeed wrote it with its expert parallelism (MoE)")
        others = self._paths_of("optim", counts.pop())[1:]
        ranks = {path: first} | {each: self._archives.value(each)["optimizer_state_dict"] for each in others}
        if self._archives.verify:
            steps = {file: self._step_in(saved) for file, saved in ranks.items()}
            require_one_step(steps, "optimizer's step", self._steps_taken)
            require_one_step({file: self._rates_in(saved) for file, saved in ranks.items()}, "learning rate")
        return ranks

    @property
    def _steps_taken(self) -> int:
        return int(self._saved.get("global_steps", 0) - self._saved.get("skipped_steps", 0))

    def _inner(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The state of the optimizer that steps the flat partitions. An elastic checkpoint has no settings."""
        inner = saved["optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"]
        if type(inner) is list:
            return {"state": dict(enumerate(inner)), "param_groups": [{"params": [n]} for n in range(len(inner))]}
        return dict(inner)

    def _step_in(self, saved: dict[str, Any]) -> float | None:
        steps = (as_number(each.get("step")) for each in self._inner(saved)["state"].values())
        return max((step for step in steps if step is not None), default=None)

    def _rates_in(self, saved: dict[str, Any]) -> tuple[float | None, ...]:
        return tuple(as_number(group.get("lr")) for group in self._inner(saved)["param_groups"])

    @cached_property
    def _groups(self) -> list[FlatGroup]:
        listed, paddings = self._saved["param_shapes"], next(iter(self._ranks.values())).get("param_alignment_paddings")
        if isinstance(listed, dict):
            raise not_read(self._path, "a DeepSpeed older than 0.5 wrote it")
        return [
            FlatGroup(
                {name: checked_sizes(shape) for name, shape in shapes.items()},
                len(self._ranks),
                is_stage_3=self._is_stage_3,
                paddings=[checked_sizes([each])[0] for each in paddings[number]] if paddings else None,
            )
            for number, shapes in enumerate(listed)
        ]

    def _master_partitions(self, group: int) -> list[StoredTensor]:
        key = "fp32_flat_groups" if self._is_stage_3 else "single_partition_of_fp32_groups"
        for path, saved in self._ranks.items():
            if len(saved[key]) != len(self._groups):
                raise damaged(path, "it has another number of parameter groups than the model's file.")
        return [saved[key][group] for saved in self._ranks.values()]

    def _masters(self) -> dict[str, Joined]:
        masters: dict[str, Joined] = {}
        for number, group in enumerate(self._groups):
            tensors = group.cut(self._master_partitions(number), list(self._ranks), self._archives)
            masters |= {each.name: tensor for each, tensor in zip(group.parameters, tensors, strict=True)}
        return masters

    def _without_frozen_ties(self, module: dict[str, Any]) -> dict[str, Any]:
        """`exclude_frozen_parameters` leaves out only the first name of a tie."""
        trained = (name for shapes in self._saved.get("param_shapes") or () for name in shapes)
        listed = set(map(without_wrappers, (*module, *trained, *(self._saved.get("frozen_param_shapes") or ()))))
        kept = copy.copy(module)
        for key in module:
            if self._aliases.get(bare := without_wrappers(key), bare) not in listed:
                del kept[key]
        return kept

    @cached_property
    def _aliases(self) -> dict[str, str]:
        shared = dict(self._saved.get("shared_params") or {})
        return {without_wrappers(name): without_wrappers(first) for name, first in shared.items()}

    def _joined_model(self) -> dict[str, Any]:
        """Stage 3 saves placeholders for the parameters, and of the trained ones only the masters."""
        joined = self._frozen() | (self._masters() if self._is_partitioned else {})
        whole = {without_wrappers(name): tensor for name, tensor in joined.items()}
        model, made = self._without_frozen_ties(self._saved["module"]), dict[str, Deferred]()
        names = {key: self._aliases.get(without_wrappers(key), without_wrappers(key)) for key in model}
        # `shared_params` lacks a module that one parent holds twice. Its placeholders are one tensor.
        holders = defaultdict(set)
        for key in (key for key in model if names[key] in whole):
            holders[model[key].storage].add(names[key])
        for key, value in model.items():
            if names[key] not in whole:
                if type(value) is not StoredTensor or value.shape != (0,) or key in self._saved["buffer_names"]:
                    continue
                if len(holders[value.storage]) != 1:
                    model[key] = Unreadable("ZeRO-3 saved only a placeholder for it, as for one that no optimizer has.")
                    continue
                (names[key],) = holders[value.storage]
            tensor = whole[names[key]]
            model[key] = made.setdefault(
                names[key], tensor if value.dtype == tensor.dtype else Cast(tensor, value.dtype)
            )
        return model

    def _frozen(self) -> dict[str, Joined]:
        count = len(self._ranks) if self._is_partitioned else self._saved["dp_world_size"]
        paths, fragments = self._paths_of("model", count), []
        steps: dict[str, Any] = {}
        for path in paths:
            saved = self._saved if path == self._path else self._archives.value(path)
            steps[path] = saved["global_steps"]
            fragments.append(saved.get("frozen_param_fragments") or {})
        if self._archives.verify:
            taken = self._step_in(next(iter(self._ranks.values()))) if self._is_partitioned else None
            require_one_step(steps, "global_steps", taken)
        frozen = {}
        for name, shape in (self._saved.get("frozen_param_shapes") or {}).items():
            group = FlatGroup({name: checked_sizes(shape)}, count, is_stage_3=True)
            (frozen[name],) = group.cut([each.get(name) for each in fragments], paths, self._archives)
        return frozen

    def _check_against_weights(self) -> None:
        """Below stage 3 the weights are whole in one file, and show whether the ranks' files are of their step."""
        weights = {without_wrappers(name): value for name, value in self._saved["module"].items()}
        for path, saved in self._ranks.items() if self._archives.verify and not self._is_stage_3 else ():
            if self._step_in(saved) == self._steps_taken:
                continue
            held = (
                (weights[name], shard)
                for number, group in enumerate(self._groups)
                for each in group.parameters
                if (name := without_wrappers(each.name)) in weights and weights[name].shape == each.shape
                for shard in group.shards(each, self._master_partitions(number))
                if shard.tensor.storage.source.name == path
            )
            differing = [
                likeness(values_of(tensor.unchecked(), 0, count), values_of(weight.unchecked(), box.offsets[0], count))
                for _, (weight, (box, tensor)) in zip(range(_SAMPLES_OF_A_RANK), held, strict=False)
                if (count := min(SAMPLED, box.numel))
            ]
            if differing and all(differing):
                raise of_another_step(path, f"its master weights are not the weights in {self._path}")

    def _joined_optimizer(self) -> Any:
        masters, inners = self._masters(), [self._inner(saved) for saved in self._ranks.values()]
        self._check_against_weights()
        saved_groups = inners[0]["param_groups"]
        if [number for group in saved_groups for number in group["params"]] != list(range(len(self._groups))):
            return _unread("an optimizer that steps something else than ZeRO's flat partitions")
        if any(group.get("use_muon") for group in saved_groups):
            return _unread("DeepSpeed's Muon")
        names, states, groups = list[str](), dict[str, Any](), []
        for group in saved_groups:
            first = len(names)
            for number in group["params"]:
                if isinstance(found := self._states_of(number, inners), Unreadable):
                    return found
                states |= found
                names += self._in_given_order([each.name for each in self._groups[number].parameters])
            settings = {key: value for key, value in group.items() if key != "param_names"}
            groups.append(settings | {"params": list(range(first, len(names)))})
        state = {
            "state": {position: states[name] for position, name in enumerate(names) if states[name]},
            "param_groups": groups,
            MASTERS: {position: masters[name] for position, name in enumerate(names)},
            CHECKED: True,
            LOSS_SCALE: _loss_scale(next(iter(self._ranks.values()))),
            COUNTERS: self._counters(),
        }
        return NamedState(state, [(f"model{self._files.key}", without_wrappers(name)) for name in names])

    def _in_given_order(self, names: list[str]) -> list[str]:
        """`round_robin_gradients` deals them out: every nth from the first, then from the second, and so on."""
        if self._is_stage_3 or not self._options.get("round_robin_gradients"):
            return names
        dealt = sorted(range(len(names)), key=lambda position: position % len(self._ranks))
        return [name for _, name in sorted(zip(dealt, names, strict=True))]

    def _states_of(self, number: int, inners: list[dict[str, Any]]) -> dict[str, dict[str, Any]] | Unreadable:
        group, slots = self._groups[number], [inner["state"].get(number) or {} for inner in inners]
        states: dict[str, dict[str, Any]] = {each.name: {} for each in group.parameters}
        for key, value in next(filter(None, slots), {}).items():
            partitions = [slot.get(key) for slot in slots]
            if isinstance(value, Deferred) and value.shape and key != "step":
                if not value.dtype.startswith(("float", "bfloat")) or not group.fits(partitions[:1]):
                    return _unread(f"an optimizer whose {key!r} has no plain value for each element, as in 8 bits")
                values: list[Any] = group.cut(partitions, list(self._ranks), self._archives)
            elif type(value) in (StoredTensor, int, float, bool, str, type(None)):
                values = [copy.copy(value) for _ in states]  # or all would count their steps in one tensor
            else:
                return _unread(f"an optimizer whose {key!r} cannot be divided among the parameters")
            for state, each in zip(states.values(), values, strict=True):
                state[key] = each
        return states

    def _whole_optimizer(self) -> Any:
        """Stage 0. In 16 bits, DeepSpeed's wrapper keeps masters, and no names."""
        saved = self._saved["optimizer"]
        if not isinstance(saved, dict) or "optimizer_state_dict" not in saved:
            return saved | {COUNTERS: self._counters()} if type(saved) is dict and "param_groups" in saved else saved
        if "fp32_groups" not in saved:
            return _unread("DeepSpeed's fused 16-bit optimizer without ZeRO, whose flat buffers have no names")
        masters = dict(enumerate(each for group in saved["fp32_groups"] for each in group))
        scale = {name: saved[name] for name in SCALER_FIELDS if name in saved and saved.get("dynamic_loss_scale")}
        ours = {MASTERS: masters, CHECKED: True, LOSS_SCALE: scale, COUNTERS: self._counters()}
        return saved["optimizer_state_dict"] | ours

    def _counters(self) -> dict[str, int]:
        counters = {name: int(self._saved.get(name, 0)) for name in ("global_steps", "global_samples", "skipped_steps")}
        accumulated = self._config.get("gradient_accumulation_steps")
        return counters | {"micro_steps": counters["global_steps"] * (accumulated if type(accumulated) is int else 1)}


def _unread(what: str) -> Unreadable:
    return Unreadable(f"it is the state of {what}, which safeckpt does not read.", _OWN_WAY)


def _loss_scale(saved: dict[str, Any]) -> dict[str, Any]:
    scaler = getattr(getattr(saved.get("loss_scaler"), "record", None), "state", None) or {}
    return {name: scaler[name] for name in SCALER_FIELDS if name in scaler and saved.get("dynamic_loss_scale")}
