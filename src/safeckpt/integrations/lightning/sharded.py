"""Lightning's FSDP, DeepSpeed and model-parallel strategies, which write folders of their own past any plugin."""

import functools
import os
import shutil
from collections.abc import Callable
from typing import Any

from safeckpt.api.loading import load
from safeckpt.distributed.rank_groups import DEFAULT_TIMEOUT, on_each
from safeckpt.format.manifest import MANIFEST
from safeckpt.integrations import hyperparameters, torch_functions
from safeckpt.integrations.lightning.packages import is_a
from safeckpt.layouts.detect import detect
from safeckpt.layouts.opening import open_checkpoint
from safeckpt.runs.named_dir import NamedDir
from safeckpt.runs.retention import Retention
from safeckpt.storage import fs
from safeckpt.storage.locations import PathOrFile, path_of
from safeckpt.training.request import MODEL, SAME_AS_RANK_0, SaveRequest
from safeckpt.training.run import Run, RunOptions

REST = "lightning"
"""The entry with all of Lightning's checkpoint but the weights and the optimizers."""
_OPTIMIZER = "optimizer"
_WEIGHTS, _OPTIMIZERS = "state_dict", "optimizer_states"


def is_ours(path: PathOrFile) -> bool:
    return (name := path_of(path)) is not None and fs.is_folder(name) and fs.is_file(fs.join(name, MANIFEST))


def is_stock(path: PathOrFile) -> bool:
    """A folder that one of these strategies wrote without safeckpt."""
    return (name := path_of(path)) is not None and fs.is_folder(name) and bool(detect(name).engines)


def without_optimizers(path: PathOrFile, map_location: Any) -> Any:
    """Lightning's own dict, from such a folder. Its optimizers are in forms that only their engines take."""
    with open_checkpoint(path, wanted=lambda key: not key.startswith(_OPTIMIZER)) as checkpoint:
        keys = [key for key in checkpoint.structure.by_label(checkpoint.root) if not key.startswith(_OPTIMIZER)]
    return {_WEIGHTS if key == MODEL else key: value for key, value in load(path, map_location, keys=keys).items()}


def joined(entries: dict[str, Any]) -> Any:
    """Lightning's own dict, from the entries of a folder."""
    if REST not in entries:
        return entries
    optimizers = [state for key, state in entries.items() if key.startswith(_OPTIMIZER)]
    return entries[REST] | {_WEIGHTS: entries[MODEL]} | ({_OPTIMIZERS: optimizers} if optimizers else {})


def remove(folder: str) -> None:
    """The manifest goes first, so that what a kill leaves is not taken for a checkpoint."""
    fs.remove(fs.join(folder, MANIFEST))
    if fs.is_local(folder):
        shutil.rmtree(folder)
    else:
        fs.for_each(fs.remove, [fs.join(folder, name) for name in fs.files_in(folder)])


def take_over(strategies: Any, fabric_strategies: Any) -> None:
    for cls in (strategies.FSDPStrategy, strategies.DeepSpeedStrategy, strategies.ModelParallelStrategy):
        for name, ours in (("save_checkpoint", _save), ("load_checkpoint", _load), ("optimizer_state", _no_state)):
            setattr(cls, name, _instead(getattr(cls, name), ours))
    for module in (strategies.fsdp, fabric_strategies.model_parallel):  # which map a pickle into memory by themselves
        if hasattr(module, "_lazy_load"):
            module._lazy_load = _instead(module._lazy_load, _lazy_load)


def _instead(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return ours(stock, *args, **kwargs)

    return method


def _lazy_load(stock: Callable[..., Any], filename: Any) -> Any:
    return (
        hyperparameters.decoded(load(filename, "cpu", mmap=True))
        if torch_functions.is_ours(filename)
        else stock(filename)
    )


def writes_folders(strategy: Any) -> bool:
    """A strategy that gathers a whole checkpoint hands it to the plugin by itself."""
    if not hasattr(strategy._checkpoint_io, "run_options"):
        return False
    if is_a(strategy, "FSDPStrategy"):
        return bool(strategy._state_dict_type == "sharded")
    return is_a(strategy, "DeepSpeedStrategy") or bool(getattr(strategy, "_save_distributed_checkpoint", False))


def _no_state(stock: Callable[..., Any], strategy: Any, optimizer: Any) -> Any:
    """The live optimizer is saved, so Lightning need not copy its state."""
    return {} if writes_folders(strategy) else stock(strategy, optimizer)


def _optimizers(strategy: Any) -> dict[str, Any]:
    return {f"{_OPTIMIZER}_{n}" if n else _OPTIMIZER: each for n, each in enumerate(strategy.optimizers)}


def _run(strategy: Any) -> Run:
    options = getattr(strategy._checkpoint_io, "run_options", None) or RunOptions(False, DEFAULT_TIMEOUT, None)
    return Run(options, alone=strategy.world_size == 1)


def _place(strategy: Any, path: Any, storage_options: Any = None) -> str:
    name = strategy.broadcast(os.fspath(path))
    resolved = getattr(strategy._checkpoint_io, "resolved", None)
    return path_of(resolved(name, storage_options) if resolved else name) or name


def _save(
    stock: Callable[..., Any], strategy: Any, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
) -> Any:
    if not writes_folders(strategy):
        return stock(strategy, checkpoint, filepath, storage_options)
    path = _place(strategy, filepath, storage_options)
    rest = {key: value for key, value in checkpoint.items() if key not in (_WEIGHTS, _OPTIMIZERS)}
    state = {MODEL: strategy.model} | (_optimizers(strategy) if checkpoint.get(_OPTIMIZERS) else {})
    with _run(strategy) as run:
        storable = functools.partial(strategy._checkpoint_io.storable, rest)
        state[REST] = on_each(run.ranks, "save_checkpoint()", lambda: storable() if run.ranks.leads else SAME_AS_RANK_0)
        run.open(NamedDir(path))
        with run.saving(checkpoint["global_step"]):
            run.commit(SaveRequest(state, with_base=True), Retention(None))
    return None


def _load(stock: Callable[..., Any], strategy: Any, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
    if not strategy.broadcast(is_ours(path := _place(strategy, checkpoint_path))):
        return stock(strategy, checkpoint_path, *args, **kwargs)
    module = strategy.lightning_module
    state: dict[str, Any] = {MODEL: strategy.model, REST: None}
    with _run(strategy) as run:
        checkpoint = run.validate(path)
        is_training = module.trainer.state.fn == "fit" and _OPTIMIZER in checkpoint.files
        state |= _optimizers(strategy) if is_training else {}
        load = run.restore(checkpoint.folder, state, strict=module.strict_loading, with_engine_state=is_training)
        load.ready_for_training()
    return hyperparameters.decoded(state[REST])
