"""torch's dtypes, by name, and how a safetensors header spells them."""

from typing import NamedTuple


class DType(NamedTuple):
    code: str
    itemsize: int
    native: bool = True
    """False where safetensors lacks the dtype, and `code` only carries its bytes."""


DTYPES: dict[str, DType] = {
    "bool": DType("BOOL", 1),
    **{f"uint{bits}": DType(f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"int{bits}": DType(f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": DType(f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    "bfloat16": DType("BF16", 2),
    "complex64": DType("C64", 8),
    "float8_e4m3fn": DType("F8_E4M3", 1),
    "float8_e4m3fnuz": DType("F8_E4M3FNUZ", 1),
    "float8_e5m2": DType("F8_E5M2", 1),
    "float8_e5m2fnuz": DType("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": DType("F8_E8M0", 1),
    "float4_e2m1fn_x2": DType("F4", 1),
    "complex32": DType("F16", 4, native=False),
    "complex128": DType("F64", 16, native=False),
    "bits16": DType("I16", 2, native=False),
    **{name: DType("U8", 1, native=False) for name in ("bits8", "bits1x8", "bits2x4", "bits4x2")},
    **{f"{sign}{bits}": DType("U8", 1, native=False) for sign in ("int", "uint") for bits in range(1, 8)},
}

NATIVE_BY_CODE = {dtype.code: name for name, dtype in DTYPES.items() if dtype.native}

_PAIRS = ("complex32", "complex128")


def to_header(dtype: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """The code and shape that a header gives for a tensor."""
    code = DTYPES[dtype].code
    if dtype in _PAIRS:
        return code, (*shape, 2)
    if code == "F4":  # safetensors counts 4-bit values and torch counts pairs; a lone pair has no such shape
        return (code, (*shape[:-1], shape[-1] * 2)) if shape else ("U8", ())
    return code, shape


def from_header(code: str, shape: tuple[int, ...], recorded: str | None) -> tuple[str, tuple[int, ...]]:
    """The inverse of `to_header`, given the tensor's dtype record if it has one."""
    dtype = recorded or NATIVE_BY_CODE[code]
    if recorded is None and code != "F4":
        return dtype, shape
    logical = shape
    if dtype in _PAIRS:
        logical = shape[:-1]
    elif code == "F4" and shape:
        logical = (*shape[:-1], shape[-1] // 2)
    if dtype not in DTYPES or to_header(dtype, logical) != (code, shape):
        raise ValueError(f"{code}{list(shape)} cannot hold {dtype}")
    return dtype, logical
