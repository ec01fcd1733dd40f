"""The plugin, which puts its own methods on one Accelerator."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import has_offloaded_params
from accelerate.utils.modeling import get_state_dict_offloaded_model
from torch import nn

from safeckpt.api import saving
from safeckpt.core.capture import state_of
from safeckpt.core.parallel.modules import engines_in
from safeckpt.core.parallel.optimizers import is_optimizer, parameters_of
from safeckpt.core.parallel.wrappers import unwrap
from safeckpt.diagnostics.during_training import Announcer
from safeckpt.diagnostics.memory import Setup
from safeckpt.distributed.rank_groups import DEFAULT_TIMEOUT, index_if_distributed
from safeckpt.errors import CheckpointError, some_of
from safeckpt.integrations import automatic
from safeckpt.integrations.accelerate import registries
from safeckpt.integrations.accelerate.states import States
from safeckpt.pretrained.export import has_own_layout
from safeckpt.storage.locations import StorageOptions
from safeckpt.training.committed import OnCommit
from safeckpt.training.mirror import mirror_at
from safeckpt.training.run import RunOptions

_OURS = (*registries.METHODS, "__getstate__")


class SafeCheckpointPlugin:
    """Has an Accelerator's `save_state`, `load_state`, `save_model` and `save` go through safeckpt.

    Args:
        background: Have `save_state` write while training goes on. Its folder then appears after it has returned.
        timeout: How long a rank waits for the others, in seconds or as a `timedelta`.
        progress: As for `safeckpt.save`.
        mirror: A URL or a second folder, to which each checkpoint is copied in the background. If it has a newer
            one than this machine, that is fetched when the plugin is attached, or a folder of your naming is loaded.
        storage_options: For the mirror, as for `safeckpt.save`.
        on_commit: Called on the main process once a checkpoint is durable, as for `safeckpt.Checkpointer`.
        incremental: Have `save_state` write only the tensors that have changed, as for a Checkpointer.
    """

    def __init__(
        self,
        *,
        background: bool = False,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        progress: bool | None = None,
        mirror: str | None = None,
        storage_options: StorageOptions = None,
        on_commit: OnCommit | None = None,
        incremental: bool = False,
    ) -> None:
        self._options = RunOptions(
            background, timeout, progress, mirror_at(mirror, storage_options), on_commit, incremental
        )
        self._attached: list[Attached] = []

    def attach(self, accelerator: Accelerator) -> "SafeCheckpointPlugin":
        """Call it on every process, before or after `prepare`. Only this Accelerator is changed."""
        registries.check(accelerator)
        options, earlier = self._options, getattr(vars(accelerator).get("save_state"), "__self__", None)
        if isinstance(earlier, Attached):
            if not earlier.is_automatic:
                raise CheckpointError("This Accelerator has a SafeCheckpointPlugin already. Detach that one first.")
            earlier.undo()
            options = automatic.combined(options, earlier.options)
        self._attached.append(Attached(accelerator, options))
        return self

    def wait(self) -> None:
        """Wait until a background save is committed and mirrored, and raise its failure if it is not."""
        for attached in self._attached:
            attached.states.wait()
            if attached.options.mirror is not None:
                attached.options.mirror.wait()

    def detach(self, accelerator: Accelerator | None = None) -> None:
        """Wait, and give the Accelerator its own methods back."""
        for attached in [each for each in self._attached if accelerator in (None, each.accelerator)]:
            self._attached.remove(attached)
            attached.undo()


class Attached:
    """Each public method has the signature of the Accelerator's own."""

    def __init__(self, accelerator: Any, options: RunOptions, *, is_automatic: bool = False) -> None:
        self.accelerator, self.options, self.is_automatic = accelerator, options, is_automatic
        self.states = States(accelerator, options, is_automatic=is_automatic)
        self._options: dict[str, Any] = {"progress": options.progress, "timeout": options.timeout}
        self._announcer = Announcer()
        self._backward_passes = 0
        self._before = {name: vars(accelerator)[name] for name in registries.METHODS if name in vars(accelerator)}
        self._stock = {name: getattr(accelerator, name) for name in registries.METHODS}
        vars(accelerator).update({name: getattr(self, name) for name in registries.METHODS})
        vars(accelerator)["__getstate__"] = self._without_plugin

    def undo(self) -> None:
        for name in _OURS:
            del vars(self.accelerator)[name]
        vars(self.accelerator).update(self._before)
        self.states.close()

    def _without_plugin(self) -> dict[str, Any]:
        """A copy, as for the workers of `datasets.map`, is a plain Accelerator."""
        return {name: value for name, value in vars(self.accelerator).items() if name not in _OURS} | self._before

    def _takes_part(self, obj: Any) -> bool:
        if index_if_distributed(obj).is_partitioned():
            return True
        each_node = self.accelerator.project_configuration.save_on_each_node
        return bool(self.accelerator.is_local_main_process if each_node else self.accelerator.is_main_process)

    def save_state(
        self, output_dir: str | None = None, safe_serialization: bool = True, **save_model_func_kwargs: Any
    ) -> Path:
        return self.states.save(output_dir)

    def load_state(
        self, input_dir: str | None = None, load_kwargs: dict[str, Any] | None = None, **load_model_func_kwargs: Any
    ) -> None:
        if odd := sorted(load_model_func_kwargs.keys() - {"strict", "map_location"}):
            raise TypeError(f"load_state takes strict and map_location for its models, not {some_of(odd)}.")
        self.states.load(input_dir, strict=load_model_func_kwargs.get("strict", True))

    def save_model(
        self,
        model: Any,
        save_directory: str | os.PathLike[str],
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        if not self._takes_part(model):
            return
        if any(map(has_offloaded_params, model.modules())):
            model = get_state_dict_offloaded_model(model)
        elif has_own_layout(unwrap(model)):  # Accelerate writes all of it, as model.safetensors
            model = state_of(model)
        saving.save(model, save_directory, max_shard_size=max_shard_size, **self._options)

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        if self.is_automatic and not safe_serialization and not index_if_distributed(obj).is_partitioned():
            self._stock["save"](obj, f)  # the script expects back what torch.save would give it
        elif self._takes_part(obj):
            saving.save(obj, f, dedupe=False if safe_serialization else None, **self._options)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        for model in (each for each in args if isinstance(each, nn.Module)):
            self._announcer.before_wrapping(model)
        try:
            return self._stock["prepare"](*args, **kwargs)
        finally:
            self.states.note_models()
            self.states.loaders.watch_optimizers()
            self._announcer.hear_others()

    def backward(self, loss: Any, **kwargs: Any) -> Any:
        """The first one is the start of training: by then, a script has called `train()` if it is going to."""
        self._backward_passes += 1
        self.states.loaders.note_update()
        if self._backward_passes == 1:
            self.states.begin_training()
        for model in registries.models(self.accelerator) if self._backward_passes == 1 else ():
            own = set(model.parameters())
            optimizers = filter(is_optimizer, registries.optimizers(self.accelerator))
            optimizer = next((each for each in optimizers if not own.isdisjoint(parameters_of(each))), None)
            # One that no optimizer steps, such as a teacher, has no state to come, and is rightly in eval mode.
            if optimizer is not None or engines_in(model):
                self._announcer.at_start(Setup(model, optimizer, self.accelerator.device), modes_count=True)
        if self._backward_passes in (1, 2 * self.accelerator.gradient_accumulation_steps):  # once all have stepped
            self._announcer.hear_others()
        return self._stock["backward"](loss, **kwargs)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = self._stock["prepare_data_loader"](data_loader, *args, **kwargs)
        self.states.loaders.by_entry()
        return prepared

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        rest = self.states.loaders.rest_of(dataloader, num_batches)
        return self._stock["skip_first_batches"](dataloader, num_batches) if rest is None else rest
