"""NumPy's arrays, scalars, dtypes and random generators."""

import math
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from safeckpt.core.kinds.base import Blob, Kind, Refusal
from safeckpt.format.dtypes import DTYPES
from safeckpt.format.strides import checked_sizes

_BIT_GENERATORS: dict[str, Any] = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def _split_dtype(dtype: np.dtype[Any]) -> tuple[Any]:
    builtin = type(dtype).__module__.startswith("numpy") and dtype.kind != "T" and not dtype.metadata
    if not builtin or npy.descr_to_dtype(description := npy.dtype_to_descr(dtype)) != dtype:
        raise Refusal(f"the NumPy dtype {dtype} has no portable description. Convert it with astype")
    return (description,)


def _check_plain(dtype: np.dtype[Any]) -> None:
    if dtype.hasobject or not dtype.itemsize:
        raise Refusal(f"values of the NumPy dtype {dtype} are not plain bytes. Convert them with tolist()")


def _split_array(array: NDArray[Any]) -> tuple[Any, ...]:
    _check_plain(array.dtype)
    if array.dtype.name in DTYPES and array.dtype.isnative:
        blob = Blob(array, array.dtype.name, array.shape)
    else:
        blob = Blob(array, "uint8", (array.nbytes,))
    return array.dtype, array.shape, bool(np.isfortran(array)), blob


def _join_array(dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool, data: NDArray[np.uint8]) -> Any:
    _check_plain(dtype)
    if math.prod(checked_sizes(shape)) * dtype.itemsize != data.nbytes:
        raise ValueError("its shape does not fit its data")
    array = np.ndarray(shape, dtype, buffer=data)
    return np.asfortranarray(array) if fortran else array


def _join_object_array(shape: tuple[int, ...], items: list[Any]) -> NDArray[Any]:
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array.reshape(checked_sizes(shape))


def _split_scalar(value: np.generic) -> tuple[Any, ...]:
    _check_plain(value.dtype)
    return value.dtype, value.tobytes()


def _join_scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    _check_plain(dtype)
    (value,) = np.frombuffer(bytearray(data), dtype)
    return value


def _split_bit_generator(generator: Any) -> tuple[Any, ...]:
    seeds = getattr(generator, "seed_seq", None)  # what spawn() derives new generators from
    return generator.state, seeds if type(seeds) is np.random.SeedSequence else None


def _join_bit_generator(state: dict[str, Any], seeds: np.random.SeedSequence | None) -> Any:
    generator = _BIT_GENERATORS[state["bit_generator"]](seeds)
    generator.state = state
    return generator


def _join_seed_sequence(state: dict[str, Any]) -> np.random.SeedSequence:
    if state["pool_size"] > 1024:
        raise ValueError("its pool is too large")
    return np.random.SeedSequence(**state)


def _join_random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_BIT_GENERATORS[state["bit_generator"]]())
    generator.set_state(state)
    return generator


def _split_random_state(generator: np.random.RandomState) -> tuple[Any]:
    state: Any = generator.get_state(legacy=False)
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise Refusal("its bit generator is not one of NumPy's own. Save get_state(legacy=False)")
    return (state,)


_DTYPE = Kind("numpy.dtype", (), _split_dtype, npy.descr_to_dtype, ((str, list),))
_SCALAR = Kind("numpy.scalar", (), _split_scalar, _join_scalar, (np.dtype, bytes))
_ARRAY = Kind("numpy.array", (), _split_array, _join_array, (np.dtype, tuple, bool, np.ndarray), True)
_OBJECT_ARRAY = Kind(
    "numpy.objects", (), lambda array: (array.shape, list(array.flat)), _join_object_array, (tuple, list), True
)

KINDS = (
    _DTYPE,
    _SCALAR,
    _ARRAY,
    _OBJECT_ARRAY,
    Kind("numpy.str", (np.str_,), lambda value: ("".join(value),), np.str_, (str,)),
    Kind("numpy.bytes", (np.bytes_,), lambda value: (bytes(memoryview(value)),), np.bytes_, (bytes,)),
    Kind("numpy.RandomState", (np.random.RandomState,), _split_random_state, _join_random_state, (dict,), True),
    Kind("numpy.SeedSequence", (np.random.SeedSequence,), lambda v: (v.state,), _join_seed_sequence, (dict,)),
    Kind(
        "numpy.BitGenerator",
        tuple(_BIT_GENERATORS.values()),
        _split_bit_generator,
        _join_bit_generator,
        (dict, (np.random.SeedSequence, type(None))),
        True,
    ),
    Kind(
        "numpy.Generator",
        (np.random.Generator,),
        lambda generator: (generator.bit_generator,),
        np.random.Generator,
        (object,),
        True,
    ),
)


def kind_of(value: object) -> Kind | None:
    if type(value) is np.ndarray:
        return _OBJECT_ARRAY if value.dtype == object else _ARRAY
    if isinstance(value, np.generic) and type(value) is value.dtype.type:
        return _SCALAR
    return _DTYPE if isinstance(value, np.dtype) else None
