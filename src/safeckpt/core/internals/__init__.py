"""Other libraries' private names: here those of modules and tensors. tests/core/test_internals.py guards them."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import SWALR


def imported(module: str, name: str) -> Any:
    """`module.name` if that module is already imported. If it is not, no instance can exist either."""
    return getattr(sys.modules.get(module), name, None)


def is_instance(value: object, module: str, name: str) -> bool:
    cls = imported(module, name)
    return cls is not None and isinstance(value, cls)


FSDP = ("torch.distributed.fsdp", "FullyShardedDataParallel")
FSDP2 = ("torch.distributed.fsdp", "FSDPModule")
DTENSOR = ("torch.distributed.tensor", "DTensor")
SHARDED_TENSOR = ("torch.distributed._shard.sharded_tensor", "ShardedTensor")
FAKE_TENSOR = ("torch._subclasses.fake_tensor", "FakeTensor")
DEEPSPEED_OPTIMIZER = ("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")
ZERO_OPTIMIZER = ("deepspeed.runtime.base_optimizer", "ZeROOptimizer")
DEEPSPEED_ENGINE = ("deepspeed.runtime.engine", "DeepSpeedEngine")
PRETRAINED_MODEL = ("transformers.modeling_utils", "PreTrainedModel")
PEFT_MODEL = ("peft.peft_model", "PeftModel")
STATEFUL_LOADER = ("torchdata.stateful_dataloader", "StatefulDataLoader")
ACCELERATED_OPTIMIZER = ("accelerate.optimizer", "AcceleratedOptimizer")
REDUNDANCY_OPTIMIZER = ("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer")
NODES_LOADER = ("torchdata.nodes.loader", "Loader")
DIFFUSERS_MODEL = ("diffusers.models.modeling_utils", "ModelMixin")
HUB_MIXIN = ("huggingface_hub.hub_mixin", "PyTorchModelHubMixin")

# Each wrapper's class, and the name of the child that it wraps.
WRAPPERS = {
    ("torch.nn.parallel", "DataParallel"): "module",
    ("torch.nn.parallel", "DistributedDataParallel"): "module",
    ("torch._dynamo.eval_frame", "OptimizedModule"): "_orig_mod",
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper"): (
        "_checkpoint_wrapped_module"
    ),
    FSDP: "_fsdp_wrapped_module",
    DEEPSPEED_ENGINE: "module",
}


def children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike `named_children`, this lists a child under each of its names."""
    return module._modules


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's own parameters and buffers, under each of their names, whatever it overrides."""
    named = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def is_state_of_module(attributes: Mapping[str, Any]) -> bool:
    """Whether these are the attributes of a pickled module."""
    return attributes.keys() >= {"_parameters", "_buffers", "_modules"}


def has_hooks(attributes: Mapping[str, Any]) -> bool:
    """For the attributes of a module."""
    return any(value for name, value in attributes.items() if name.startswith("_") and name.endswith("_hooks"))


def without_weak_references(attributes: dict[str, Any]) -> dict[str, Any]:
    """Of a module's. An RNN has some, to see whether its weights were replaced."""
    return attributes | {name: [None] * len(attributes[name]) for name in attributes.keys() & {"_flat_weight_refs"}}


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    skipped = module._non_persistent_buffers_set
    return {name: buffer for name, buffer in module._buffers.items() if buffer is not None and name not in skipped}


def with_children(module: nn.Module, replacements: Mapping[str, nn.Module | None]) -> nn.Module:
    """A shadow of `module` that has the same parameters, buffers and hooks, but other children."""
    hooks = module._load_state_dict_post_hooks.copy()
    return _shadow(type(module), module, _modules=dict(replacements), _load_state_dict_post_hooks=hooks)


def without_sharding(
    module: nn.Module, children: Mapping[str, nn.Module | None], tensors: Mapping[str, Tensor | None]
) -> nn.Module:
    """A shadow with other children and tensors, and without the class and the hooks that FSDP2 gave `module`."""
    added = imported(*FSDP2)
    cls = next(cls for cls in type(module).__mro__ if added is None or not issubclass(cls, added))
    hooks = {
        kind: OrderedDict((key, hook) for key, hook in vars(module)[kind].items() if not _is_fsdps(hook))
        for kind in ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
    }
    buffers = {name: tensors.get(name, buffer) for name, buffer in module._buffers.items()}
    parameters = {name: tensor for name, tensor in tensors.items() if name not in buffers}
    parameters |= {
        name: None for name, parameter in module._parameters.items() if parameter is None and name not in tensors
    }
    shadow = _shadow(cls, module, _modules=dict(children), _parameters=parameters, _buffers=buffers, **hooks)
    for name in parameters:  # the older FSDP leaves views under these names
        vars(shadow).pop(name, None)
    return shadow


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith("torch.distributed.")


def _shadow(cls: type, module: nn.Module, **changes: Any) -> nn.Module:
    shadow: nn.Module = object.__new__(cls)
    vars(shadow).update(vars(module), **changes)
    shadow.register_load_state_dict_post_hook(_WriteBack(vars(module), dict(vars(shadow))))
    return shadow


class _WriteBack:
    """Passes on to the original module what loading sets on its shadow, such as extra state."""

    def __init__(self, original: dict[str, Any], before: dict[str, Any]) -> None:
        self._original = original
        self._before = before

    def __call__(self, shadow: nn.Module, _: object) -> None:
        before, self._before = self._before, dict(vars(shadow))
        self._original.update({k: v for k, v in vars(shadow).items() if k not in before or before[k] is not v})

    def __reduce__(self) -> tuple[Any, ...]:
        return _WriteBack, ({}, {})  # a copy of the shadow is a module of its own


def module_versions(state: object) -> dict[str, Any] | None:
    """What a state dict records about each module, by the module's name."""
    return getattr(state, "_metadata", None)


def set_module_versions(state: Any, versions: Mapping[str, Any]) -> None:
    state._metadata = versions


def is_zero3_parameter(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def is_zero3_placeholder(tensor: Any) -> bool:
    """Whether this is a ZeRO-3 parameter that is not gathered right now."""
    if not is_zero3_parameter(tensor) or tensor.numel():
        return False
    return 0 not in getattr(tensor, "ds_shape", ())


def lasting_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Of a tensor's, without the marks that bitsandbytes puts on paged memory: a copy is not paged, nor on that GPU."""
    marks = ("is_paged", "page_deviceid") if "page_deviceid" in attributes else ()
    return {name: value for name, value in attributes.items() if name not in marks}


def is_fsdp_piece(tensor: Tensor) -> bool:
    """Whether this is a flat parameter of the older FSDP, or one of the parameters that lie in it."""
    return bool(getattr(tensor, "_is_flat_param", False) or getattr(tensor, "_fsdp_flattened", False))


def is_localized_dtensor(tensor: Tensor) -> bool:
    """Whether this is the shard of a DTensor, which DDP has put in its place."""
    return hasattr(tensor, "_st_info")


def strided_indices(dtensor: Any) -> list[Tensor] | None:
    """By dimension, the indices that this rank holds of a DTensor with a strided shard. None for any other."""
    if not any(hasattr(placement, "split_factor") for placement in dtensor.placements):
        return None
    mesh, held = dtensor.device_mesh, [torch.arange(size, device="cpu") for size in dtensor.shape]
    for placement, count, place in zip(dtensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if (dim := getattr(placement, "dim", None)) is not None:
            along = held[dim].view([-1 if other == dim else 1 for other in range(len(held))])
            held[dim] = placement._split_tensor(along, count, with_padding=False)[0][place].flatten()
    return held


def drop_unreduced_gradients(fsdp2: Any) -> None:
    """Those that FSDP2 keeps beside its parameters while gradient sync is off."""
    state = fsdp2._get_fsdp_state()
    for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
        group._partial_reduce_output = None
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def tensor_without_values(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def mark_as_parameter(tensor: Any) -> None:
    """For an instance of a subclass of Tensor, which `isinstance` then takes for a Parameter."""
    tensor._is_param = True


# Older torch keeps one of these functions in SWALR's state.
ANNEALING = {"cos": SWALR._cosine_anneal, "linear": SWALR._linear_anneal}


INNER_SCHEDULERS = "_schedulers"
# In the states of torch's schedulers and of timm's, the lists that have an item for each of the optimizer's groups.
LISTS_BY_GROUP = (
    *("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"),
    *("base_values", "warmup_steps"),
)


def inner_schedulers(state: Mapping[str, Any]) -> Any:
    """The states that a SequentialLR's or a ChainedScheduler's state holds."""
    return state.get(INNER_SCHEDULERS, [])


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Unlike torch.utils.swap_tensors, this keeps each object's class and attributes, and allows weak references."""
    torch._C._swap_tensor_impl(first, second)


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values. The public accessors refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def empty_quantized(shape: Sequence[int], dtype: torch.dtype, device: torch.device, **scheme: Any) -> Tensor:
    make: Any = torch._empty_per_channel_affine_quantized if "axis" in scheme else torch._empty_affine_quantized
    tensor: Tensor = make(shape, dtype=dtype, device=device, **scheme)
    return tensor


def has_load_hooks(module: nn.Module) -> tuple[bool, bool]:
    """Whether code of the module's own may change a state before it is loaded, and whether any runs after."""
    cls = type(module)
    before = (
        cls._load_from_state_dict is not nn.Module._load_from_state_dict
        or "_load_from_state_dict" in vars(module)
        or bool(module._load_state_dict_pre_hooks)
    )
    return before, any(type(hook) is not _WriteBack for hook in module._load_state_dict_post_hooks.values())


def has_state_hooks(optimizer: torch.optim.Optimizer) -> bool:
    kinds = (
        f"_optimizer_{method}_{when}_hooks" for method in ("state_dict", "load_state_dict") for when in ("pre", "post")
    )
    return any(vars(optimizer).get(kind) for kind in kinds)


def forbidden_globals(pickles: IO[bytes], count: int) -> set[str]:
    """The names in the next `count` pickles that torch's restricted loader would refuse now. Runs nothing."""
    from torch import _weights_only_unpickler as restricted

    named = set().union(*(restricted.get_globals_in_pkl(pickles) for _ in range(count)))
    return named - set(restricted._get_allowed_globals()) - set(restricted._get_user_allowed_globals())


def writes_to(tensor: Tensor) -> int:
    """Grows with each write in place."""
    return 0 if tensor.is_inference() else tensor._version


def watching_writes(before: Callable[[Tensor], None]) -> AbstractContextManager[Any]:
    """Within the block, `before` sees each tensor that an operator declares it is about to write to."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            for position, argument in enumerate(func._schema.arguments if func._schema.is_mutable else ()):
                if argument.alias_info is not None and argument.alias_info.is_write:
                    given = args[position] if position < len(args) else (kwargs or {}).get(argument.name)
                    for tensor in given if isinstance(given, (list, tuple)) else [given]:
                        if isinstance(tensor, Tensor):
                            before(tensor)
            return func(*args, **kwargs or {})

    return Watch()  # type: ignore[no-untyped-call]


def without_compiling() -> AbstractContextManager[Any]:
    """Unlike `set_stance` alone, this does not import the compiler."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
