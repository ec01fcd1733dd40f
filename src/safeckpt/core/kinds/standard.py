"""Types from Python's standard library."""

import argparse
import base64
import datetime as dt
import decimal
import fractions
import os
import pathlib
import random
import struct
import types
import uuid
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeckpt.core.kinds.base import Blob, Kind, Refusal
from safeckpt.core.kinds.classes import is_stateful
from safeckpt.core.kinds.records import check_key

# From these lengths on, a value is stored as a tensor, which keeps the header small.
_BLOB_FROM = 1024
PACK_FROM = 1024


def _split_bytes(value: bytes | bytearray) -> tuple[str | Blob]:
    if len(value) < _BLOB_FROM:
        return (base64.b64encode(value).decode(),)
    return (Blob(np.frombuffer(value, np.uint8), "uint8", (len(value),)),)


def _raw(part: str | NDArray[np.uint8]) -> bytes | memoryview:
    return base64.b64decode(part, validate=True) if isinstance(part, str) else part.data


def packed_dtype(values: Sequence[Any]) -> str | None:
    """The dtype of the tensor that can stand for a list, if one can."""
    element_types = set(map(type, values))
    if element_types == {int} and min(values) >= -(2**63) and max(values) < 2**63:
        return "int64"
    return "float64" if element_types == {float} else None


def _split_packed(values: Sequence[Any]) -> tuple[str, str, Blob]:
    dtype = "int64" if type(values[0]) is int else "float64"
    return type(values).__name__, dtype, Blob(np.array(values, dtype), dtype, (len(values),))


def _join_packed(container: str, dtype: str, data: NDArray[np.uint8]) -> Any:
    values = data.view({"int64": np.int64, "float64": np.float64}[dtype]).tolist()
    return {"list": list, "tuple": tuple}[container](values)


def _order(value: Any) -> tuple[str, Any]:
    """Sorts a set's members the same way in every process, whatever their types."""
    if isinstance(value, (tuple, frozenset)):
        members = list(map(_order, value))
        return type(value).__qualname__, members if isinstance(value, tuple) else sorted(members)
    return type(value).__qualname__, value if type(value) is int else repr(value)


def _split_set(members: Iterable[Any]) -> tuple[list[Any]]:
    for member in members:
        if is_stateful(member):
            raise Refusal(f"it is a set that holds a {type(member).__name__}, whose state no set can hold. Use a list")
        check_key(member)
    return (sorted(members, key=_order),)


def _set(cls: Any) -> Kind:
    def join(members: list[Any]) -> Any:
        for member in members:
            check_key(member)
        return cls(members)

    return Kind(cls.__name__, (cls,), _split_set, join, (list,), keeps_identity=cls is set)


_FACTORIES: dict[str, Any] = {
    cls.__name__: cls for cls in (bool, int, float, str, list, tuple, dict, set, OrderedDict, Counter, deque)
}


def _split_defaultdict(value: defaultdict[Any, Any]) -> tuple[str | None, dict[Any, Any]]:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise Refusal(
            f"the default_factory of this defaultdict is code ({factory!r}). Save dict(value), or use a "
            "built-in type such as list or int as the factory"
        )
    return None if factory is None else factory.__name__, dict(value)


def path_of(name: str, *parts: str) -> pathlib.PurePath:
    pure = {"PosixPath": pathlib.PurePosixPath, "WindowsPath": pathlib.PureWindowsPath}[name.removeprefix("Pure")]
    # The other operating system's paths can exist here only in their pure form.
    return pathlib.Path(*parts) if name == ("WindowsPath" if os.name == "nt" else "PosixPath") else pure(*parts)


def _join_namespace(name: str, attributes: dict[str, Any]) -> object:
    namespace = {"Namespace": argparse.Namespace, "SimpleNamespace": types.SimpleNamespace}[name]()
    vars(namespace).update(attributes)
    return namespace


def _split_moment(value: dt.datetime | dt.time) -> tuple[str, dt.tzinfo | None, int]:
    return value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold


def _moment(cls: Any) -> Kind:
    def join(text: str, zone: dt.tzinfo | None, fold: int) -> Any:
        return cls.fromisoformat(text).replace(tzinfo=zone, fold=fold)

    return Kind(cls.__name__, (cls,), _split_moment, join, (str, (dt.tzinfo, type(None)), int))


def _split_timezone(zone: dt.timezone) -> tuple[dt.timedelta, str | None]:
    offset, name = zone.utcoffset(None), zone.tzname(None)
    return offset, None if name == dt.timezone(offset).tzname(None) else name


def _split_zone(zone: zoneinfo.ZoneInfo) -> tuple[str]:
    if zone.key is None:
        raise Refusal("this time zone has no name. Convert the time with astimezone(datetime.timezone.utc)")
    return (zone.key,)


def _join_zone(key: str) -> zoneinfo.ZoneInfo:
    try:
        return zoneinfo.ZoneInfo(key)
    except zoneinfo.ZoneInfoNotFoundError:
        raise Refusal(f"this machine does not know the time zone {key!r}. Install the tzdata package") from None


def _join_random(state: tuple[Any, ...]) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _textual(cls: Any) -> Kind:
    return Kind(cls.__name__, (cls,), lambda value: (str(value),), cls, (str,))


_TEXT_OR_BLOB = ((str, np.ndarray),)
_OPTIONAL_STR = (str, type(None))

# For the numbers that JSON cannot hold exactly: the bits of inf and nan, and integers beyond 2**53.
FLOAT = Kind(
    "float",
    (),
    lambda value: (struct.pack(">d", value).hex(),),
    lambda bits: struct.unpack(">d", bytes.fromhex(bits))[0],
    (str,),
)
INT = Kind("int", (), lambda value: (f"{value:x}",), lambda digits: int(digits, 16), (str,))
PACKED = Kind("packed", (), _split_packed, _join_packed, (str, str, np.ndarray))

KINDS = (
    FLOAT,
    INT,
    PACKED,
    # Only for strings with surrogates, two of which JSON would read back as one character.
    Kind(
        "str",
        (str,),
        lambda value: (value.encode(errors="surrogatepass"),),
        lambda data: data.decode(errors="surrogatepass"),
        (bytes,),
    ),
    Kind("complex", (complex,), lambda value: (value.real, value.imag), complex, (float, float)),
    Kind("bytes", (bytes,), _split_bytes, lambda part: bytes(_raw(part)), _TEXT_OR_BLOB),
    Kind("bytearray", (bytearray,), _split_bytes, lambda part: bytearray(_raw(part)), _TEXT_OR_BLOB, True),
    _set(set),
    _set(frozenset),
    Kind("range", (range,), lambda value: (value.start, value.stop, value.step), range, (int,) * 3),
    Kind("slice", (slice,), lambda value: (value.start, value.stop, value.step), slice, (object,) * 3),
    Kind("ellipsis", (types.EllipsisType,), lambda _: (), lambda: ..., ()),
    Kind("deque", (deque,), lambda value: (list(value), value.maxlen), deque, (list, (int, type(None))), True),
    Kind("Counter", (Counter,), lambda value: (dict(value),), Counter, (dict,), True),
    Kind(
        "defaultdict",
        (defaultdict,),
        _split_defaultdict,
        lambda factory, items: defaultdict(None if factory is None else _FACTORIES[factory], items),
        (_OPTIONAL_STR, dict),
        True,
    ),
    Kind(
        "namespace",
        (argparse.Namespace, types.SimpleNamespace),
        lambda value: (type(value).__name__, dict(vars(value))),
        _join_namespace,
        (str, dict),
        True,
    ),
    Kind(
        "path",
        (pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
        lambda value: (type(value).__name__, str(value)),
        path_of,
        (str, str),
    ),
    _moment(dt.datetime),
    _moment(dt.time),
    Kind("date", (dt.date,), lambda value: (value.isoformat(),), dt.date.fromisoformat, (str,)),
    Kind(
        "timedelta",
        (dt.timedelta,),
        lambda value: (value.days, value.seconds, value.microseconds),
        dt.timedelta,
        (int,) * 3,
    ),
    Kind(
        "timezone",
        (dt.timezone,),
        _split_timezone,
        lambda offset, name: dt.timezone(offset) if name is None else dt.timezone(offset, name),
        (dt.timedelta, _OPTIONAL_STR),
    ),
    Kind("ZoneInfo", (zoneinfo.ZoneInfo,), _split_zone, _join_zone, (str,)),
    _textual(decimal.Decimal),
    _textual(uuid.UUID),
    Kind(
        "Fraction",
        (fractions.Fraction,),
        lambda value: tuple(map(int, value.as_integer_ratio())),
        fractions.Fraction,
        (int, int),
    ),
    Kind("Random", (random.Random,), lambda value: (value.getstate(),), _join_random, (tuple,), True),
)
