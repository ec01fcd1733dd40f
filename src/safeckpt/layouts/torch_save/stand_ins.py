"""The harmless types of real checkpoints, as torch's restricted loader may be given them.

Some cannot be handed over as they are. NumPy's own constructors would let a file make an array of
pointers out of bytes, and the loader fills no containers but plain ones. Those get stand-ins.
"""

import argparse
import builtins
import datetime
import functools
import types
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.torch_version import TorchVersion

from safeckpt.core.kinds.standard import path_of

_BUILTINS = ("bool", "int", "float", "str", "bytes", "list", "tuple", "dict", "frozenset", "slice", "range")
_AS_THEY_ARE = (
    argparse.Namespace,
    types.SimpleNamespace,
    TorchVersion,
    datetime.date,
    datetime.datetime,
    datetime.time,
    datetime.timedelta,
    datetime.timezone,
)
_LIGHTNING_HOMES = (
    "lightning.fabric.utilities.data",
    "lightning_fabric.utilities.data",
    "lightning.pytorch.utilities.parsing",
    "pytorch_lightning.utilities.parsing",
)


def name_of_safe_global(item: Any) -> str:
    return str(item[1]) if isinstance(item, tuple) else f"{item.__module__}.{item.__qualname__}"


class _DType:
    def __init__(self, code: str) -> None:
        self.real: np.dtype[Any] = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, order, subarray, names, fields, itemsize, *rest = state
        if names is not None:
            formats, offsets = [fields[name][0].real for name in names], [fields[name][1] for name in names]
            self.real = np.dtype({"names": list(names), "formats": formats, "offsets": offsets, "itemsize": itemsize})
        elif subarray is not None:
            self.real = np.dtype((subarray[0].real, subarray[1]))
        elif self.real.kind in "mM":
            unit, count = rest[2][1][:2]
            self.real = np.dtype(f"{order}{self.real.kind}8[{count}{unit.decode()}]".replace("[1generic]", ""))
        else:
            self.real = self.real.newbyteorder(order)


def _from_bytes(data: bytes | str, dtype: _DType) -> Any:
    raw = data.encode("latin1") if isinstance(data, str) else data  # Python 2 had one type for both
    return np.frombuffer(bytearray(raw), dtype.real)  # which refuses dtypes that hold objects


class _Array:
    real: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        if dtype.real.kind == "O":
            self.real = np.fromiter(list(data), object).reshape(shape)
        else:
            self.real = _from_bytes(data, dtype).reshape(shape, order="F" if fortran else "C")


def _scalar(dtype: _DType, data: bytes | str = b"") -> Any:
    return _from_bytes(data, dtype)[0] if dtype.real.itemsize else dtype.real.type()


class _AttributeDict:
    def __new__(cls, *_: object) -> Any:
        return {}


class StandIns:
    """Serves the pickles of one checkpoint."""

    def __init__(self) -> None:
        self.real: dict[int, Callable[[], Any]] = {}
        """By the id of each stand-in, a function that gives the value it stands for."""
        self.by_name: dict[str, Any] = {
            **{f"builtins.{name}": getattr(builtins, name) for name in _BUILTINS},
            **{f"{cls.__module__}.{cls.__name__}": cls for cls in _AS_THEY_ARE},
            **{f"{home}.AttributeDict": _AttributeDict for home in _LIGHTNING_HOMES},
            "collections.defaultdict": self._defaultdict,
            "collections.deque": self._deque,
            "numpy.dtype": self._dtype,
            "numpy.ndarray": _Array,
            "safeckpt.dtype": _DType,  # the loader sets the state only of classes that it was given
        }
        for home in ("numpy.core.multiarray", "numpy._core.multiarray"):
            self.by_name |= {f"{home}._reconstruct": self._array, f"{home}.scalar": _scalar}
        for name in ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"):
            self.by_name |= {
                f"{home}.{name}": functools.partial(path_of, name) for home in ("pathlib", "pathlib._local")
            }

    def _standing_in(self, stand_in: Any, make_real: Callable[[Any], Any]) -> Any:
        self.real[id(stand_in)] = functools.partial(make_real, stand_in)  # which also keeps the id taken
        return stand_in

    def _dtype(self, code: str, *_: object) -> Any:
        return self._standing_in(_DType(code), lambda dtype: dtype.real)

    def _array(self, *_: object) -> Any:
        return self._standing_in(_Array(), lambda array: array.real)

    def _defaultdict(self, factory: Any = None) -> Any:
        factory = deque if factory == self._deque else factory
        return self._standing_in({}, lambda items: defaultdict(factory, items))

    def _deque(self, items: Any = (), maxlen: int | None = None) -> Any:
        return self._standing_in(list(items), lambda items: deque(items, maxlen))
