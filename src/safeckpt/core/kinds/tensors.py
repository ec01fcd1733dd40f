"""Tensors that are more than an array of values, taken apart into plain ones."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.kinds.base import Kind, Refusal, qualified_name
from safeckpt.core.kinds.classes import is_safe_global, safe_class
from safeckpt.core.kinds.registry import how_to_register
from safeckpt.core.tensors.sharded import Sharded
from safeckpt.format.strides import checked_sizes, row_major


def _split_variable(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.detach(), tensor.requires_grad, internals.lasting_attributes(vars(tensor))


def _with_attributes(tensor: Tensor, attributes: dict[str, Any]) -> Tensor:
    vars(tensor).update(internals.lasting_attributes(attributes))
    return tensor


def _join_parameter(data: Tensor, requires_grad: bool, attributes: dict[str, Any]) -> Tensor:
    return _with_attributes(nn.Parameter(data, requires_grad), attributes)


def _join_variable(data: Tensor, requires_grad: bool, attributes: dict[str, Any]) -> Tensor:
    return _with_attributes(data.detach().requires_grad_(requires_grad), attributes)


def _tensor_class(name: str) -> Any:
    cls = safe_class(name)
    if not issubclass(cls, Tensor):
        raise ValueError(f"{name} is not a tensor class")
    return cls


def _split_subclass(tensor: Tensor) -> tuple[Any, ...]:
    data = Tensor.as_subclass(tensor, Tensor).detach()
    return qualified_name(type(tensor)), data, tensor.requires_grad, dict(vars(tensor))


def _join_subclass(name: str, data: Tensor, requires_grad: bool, attributes: dict[str, Any]) -> Tensor:
    tensor = _with_attributes(data.detach().as_subclass(_tensor_class(name)), attributes)
    tensor.requires_grad = requires_grad
    return tensor


def _split_flattened(tensor: Any) -> tuple[Any, ...]:
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    traits = (tuple(tensor.shape), tensor.stride(), isinstance(tensor, nn.Parameter), tensor.requires_grad)
    return qualified_name(type(tensor)), inner, context, *traits


def _join_flattened(
    name: str, inner: dict[str, Any], context: Any, shape: Any, strides: Any, parameter: bool, requires_grad: bool
) -> Tensor:
    cls = _tensor_class(name)
    try:
        tensor: Tensor = cls.__tensor_unflatten__(inner, context, torch.Size(shape), strides)
    except Exception as error:
        raise Refusal(f"{name} raised {error!r}. Use the version of its library that saved it") from error
    if parameter:
        return nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _require_contiguous(parts: dict[str, Tensor]) -> None:
    # Otherwise a few bytes could pose as a huge expanded tensor, which torch would then copy.
    if not all(type(part) is not Tensor or part.is_contiguous() for part in parts.values()):
        raise ValueError("a part is not contiguous")


def _split_sparse(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.layout is torch.sparse_coo:
        parts = dict(zip(("indices", "values"), internals.coo_parts(tensor), strict=True))
    else:
        by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
        parts = {
            "compressed_indices": tensor.crow_indices() if by_row else tensor.ccol_indices(),
            "plain_indices": tensor.col_indices() if by_row else tensor.row_indices(),
            "values": tensor.values(),
        }
    coalesced = tensor.layout is torch.sparse_coo and tensor.is_coalesced()
    traits = (tensor.layout, tuple(tensor.shape), coalesced)
    parts = {name: part.contiguous() for name, part in parts.items()}
    try:
        # Loading checks the indices, so find out now; on the CPU, where a failure does not poison the device.
        _join_sparse(*traits, {name: part.cpu() for name, part in parts.items()})
    except RuntimeError as error:
        raise Refusal(f"this sparse tensor is malformed ({error}). Build it with check_invariants=True") from error
    return *traits, parts


def _join_sparse(layout: torch.layout, shape: Any, coalesced: bool, parts: dict[str, Tensor]) -> Tensor:
    _require_contiguous(parts)
    values = parts["values"]
    options: dict[str, Any] = {"device": values.device, "check_invariants": not values.is_meta}
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(parts["indices"], values, shape, is_coalesced=coalesced, **options)
    indices = parts["compressed_indices"], parts["plain_indices"]
    return torch.sparse_compressed_tensor(*indices, values, shape, layout=layout, **options)


_INTEGERS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}


def _packed_bytes(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    *rows, columns = shape or (1,)
    return math.prod(rows) * -(-columns // _PER_BYTE[dtype])


def _storage_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def _split_quantized(tensor: Tensor) -> tuple[Any, ...]:
    shape = tuple(tensor.shape)
    if tensor.dtype in _INTEGERS:
        integers = _storage_as(tensor, _INTEGERS[tensor.dtype])
        integers = integers.as_strided(shape, tensor.stride(), tensor.storage_offset())
    elif tensor.is_contiguous() and not tensor.storage_offset():
        # torch allocates whole bytes for each row but packs across rows, and leaves the rest unset.
        integers = _storage_as(tensor, torch.uint8)[: -(-tensor.numel() // _PER_BYTE[tensor.dtype])]
        integers = nn.functional.pad(integers, (0, _packed_bytes(tensor.dtype, shape) - len(integers)))
    else:
        raise Refusal(f"it is a view of a packed {tensor.dtype} tensor. Save the whole tensor")
    if tensor.qscheme() == torch.per_tensor_affine:
        scheme: dict[str, Any] = {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    else:
        scheme = {
            "scales": tensor.q_per_channel_scales().contiguous(),
            "zero_points": tensor.q_per_channel_zero_points().contiguous(),
            "axis": tensor.q_per_channel_axis(),
        }
    return tensor.dtype, shape, integers, scheme


def _join_quantized(dtype: torch.dtype, shape: Any, integers: Tensor, scheme: dict[str, Any]) -> Tensor:
    shape = checked_sizes(shape)
    if integers.is_meta:
        raise Refusal("torch has no quantized tensors on the meta device. Use map_location='cpu'")
    if dtype in _INTEGERS:
        fits = (integers.dtype, integers.shape) == (_INTEGERS[dtype], shape)
    else:
        fits = (integers.dtype, integers.shape) == (torch.uint8, (_packed_bytes(dtype, shape),))
        fits = fits and integers.is_contiguous() and not integers.storage_offset()
    if "axis" in scheme:
        _require_contiguous(scheme)
        fits = fits and scheme["axis"] >= 0 and len(scheme["scales"]) == shape[scheme["axis"]]
    if not fits:  # torch checks none of this, and would read out of bounds
        raise ValueError("its parts do not fit its shape")
    tensor = internals.empty_quantized([0], dtype, integers.device, **scheme)
    strides = integers.stride() if dtype in _INTEGERS else row_major(shape)
    return tensor.set_(integers.untyped_storage(), integers.storage_offset(), shape, strides)


def _split_jagged(tensor: Any) -> tuple[Any, ...]:
    ragged = next(axis for axis, size in enumerate(tensor.shape) if not isinstance(size, int))
    parts = {"values": tensor.values().detach(), "offsets": tensor.offsets(), "lengths": tensor.lengths()}
    return parts, ragged, tensor.requires_grad


def _join_jagged(parts: dict[str, Any], ragged: int, requires_grad: bool) -> Tensor:
    tensor: Tensor = torch.nested.nested_tensor_from_jagged(
        parts["values"], parts["offsets"], parts["lengths"], jagged_dim=ragged
    )
    return tensor.detach().requires_grad_() if requires_grad else tensor


_VARIABLE_PARTS = (Tensor, bool, dict)
PARAMETER = Kind("parameter", (), _split_variable, _join_parameter, _VARIABLE_PARTS, True)
VARIABLE = Kind("variable", (), _split_variable, _join_variable, _VARIABLE_PARTS, True)
_SUBCLASS = Kind("subclass", (), _split_subclass, _join_subclass, (str, *_VARIABLE_PARTS), True)
_FLATTENED = Kind(
    "flattened", (), _split_flattened, _join_flattened, (str, dict, object, tuple, tuple, bool, bool), True
)
_SPARSE = Kind("sparse", (), _split_sparse, _join_sparse, (torch.layout, tuple, bool, dict), True)
_QUANTIZED = Kind("quantized", (), _split_quantized, _join_quantized, (torch.dtype, tuple, Tensor, dict), True)
_JAGGED = Kind("jagged", (), _split_jagged, _join_jagged, (dict, int, bool), True)
KINDS = (PARAMETER, VARIABLE, _SUBCLASS, _FLATTENED, _SPARSE, _QUANTIZED, _JAGGED)

_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def is_plain(tensor: Tensor) -> bool:
    """Whether the values, dtype, shape, strides and device are all there is to `tensor`."""
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested or vars(tensor))
    )


def holds_values_alone(value: object) -> bool:
    """Whether it is a plain tensor, or stands in for one."""
    return isinstance(value, Sharded) or (isinstance(value, Tensor) and is_plain(value))


def kind_of(tensor: Tensor) -> Kind | None:
    """The kind of a tensor that is not plain. None for a backend's stand-in for a plain one."""
    cls = type(tensor)
    if tensor.layout is torch.jagged:
        return _JAGGED
    if tensor.is_nested:
        raise Refusal("it is a strided nested tensor. Save list(tensor.unbind()), or use layout=torch.jagged")
    if cls is nn.Parameter:
        return PARAMETER
    if cls is not Tensor:
        return _subclass_kind(tensor)
    if tensor.requires_grad or vars(tensor):
        return VARIABLE
    if tensor.is_quantized:
        return _QUANTIZED
    if tensor.layout in _SPARSE_LAYOUTS:
        return _SPARSE
    raise Refusal(f"its layout, {tensor.layout}, is private to a backend. Save tensor.to_dense()")


def _subclass_kind(tensor: Tensor) -> Kind | None:
    cls: Any = type(tensor)
    flattens = hasattr(cls, "__tensor_flatten__") and hasattr(cls, "__tensor_unflatten__")
    if not flattens and cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        if tensor.is_cpu or tensor.is_cuda:
            raise Refusal(
                f"a {cls.__name__} keeps its values to itself. Give it __tensor_flatten__ and "
                f"__tensor_unflatten__, or call {how_to_register(cls)}"
            )
        return None  # a backend written in Python has such a class for all its tensors
    if not is_safe_global(cls):
        raise Refusal(
            f"it is a {cls.__name__}, a tensor subclass that is not among torch's safe globals. Call "
            f"torch.serialization.add_safe_globals([{cls.__name__}]), or {how_to_register(cls)}"
        )
    return _FLATTENED if flattens else _SUBCLASS
