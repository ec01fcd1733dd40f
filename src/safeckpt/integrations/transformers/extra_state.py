"""What a Trainer's checkpoint needs beyond the Trainer's own: the user's `state`, and what TRL's trainers keep."""

from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

from safeckpt.core import internals
from safeckpt.errors import some_of
from safeckpt.runtime.log import logger
from safeckpt.training.request import MODEL, check_state, refuse_stand_ins

POSITION = "data"
_REFERENCE, _GENERATIONS = "reference_model", "generations"
OWN = (MODEL, "optimizer", "scheduler", "scaler", POSITION, _REFERENCE, _GENERATIONS)


def checked_state(state: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if state is None or state == {}:
        return {} if state is None else state
    if isinstance(state, Mapping) and not isinstance(state, MutableMapping):
        raise TypeError("state takes a dict that a resume can update, not a read-only mapping.")
    check_state(state)
    refuse_stand_ins(state)
    if taken := [key for key in state if key in OWN]:
        raise ValueError(f"state has the keys {some_of(taken)}, which the Trainer's own entries use. Rename them.")
    return state


class _Generations:
    """GRPO and its like generate completions once, and train on them for several steps."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def _shape(self) -> list[Any]:
        args = self._trainer.args
        names = ("world_size", "train_batch_size", "gradient_accumulation_steps", "steps_per_generation")
        return [getattr(args, name, None) for name in names]

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._trainer._step, "batches": self._trainer._buffered_inputs, "shape": self._shape()}

    def take(self, saved: Mapping[str, Any]) -> None:
        if saved["shape"] == self._shape():  # or the trainer generates anew
            self._trainer._step, self._trainer._buffered_inputs = saved["step"], saved["batches"]


def _has_generations(trainer: Any) -> bool:
    return bool(vars(trainer).keys() >= {"_step", "_buffered_inputs"})


def _reference(trainer: Any) -> dict[str, Any]:
    """With `sync_ref_model`, training changes the reference model too."""
    is_synced = getattr(trainer.args, "sync_ref_model", False) and getattr(trainer, "ref_model", None) is not None
    return {_REFERENCE: trainer.ref_model} if is_synced else {}


def to_save(trainer: Any) -> dict[str, Any]:
    return _reference(trainer) | (
        {_GENERATIONS: _Generations(trainer).state_dict()} if _has_generations(trainer) else {}
    )


def to_restore(trainer: Any, path: str, saved: Collection[str]) -> dict[str, Any]:
    wanted = _reference(trainer) | ({_GENERATIONS: None} if _has_generations(trainer) else {})
    if (lacking := [key for key in wanted if key not in saved]) and trainer.is_world_process_zero():
        logger.warning("%s has no %s, so the resume is not exact.", path, some_of(lacking))
    return {key: value for key, value in wanted.items() if key in saved}


def hand_over(trainer: Any, restored: Mapping[str, Any]) -> None:
    if restored.get(_GENERATIONS):
        _Generations(trainer).take(restored[_GENERATIONS])


def writes_after_save(trainer: Any) -> bool:
    """GRPO then adds a file of its own to the checkpoint, which must exist by then."""
    return bool(getattr(trainer, "use_adaptive_entropy", False))


def warn_of_unsaved(trainer: Any) -> None:
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    if internals.is_instance(optimizer, "transformers.trainer_pt_utils", "LayerWiseDummyOptimizer"):
        logger.warning(
            "A layerwise optimizer keeps its moments and its schedule in gradient hooks, where no checkpoint reaches. "
            "After a resume both start again. For an exact resume, use optim=%r.",
            str(getattr(trainer.args.optim, "value", trainer.args.optim)).removesuffix("_layerwise"),
        )
