"""`torch.save` and `torch.load` under `install`."""

import contextlib
import functools
import io
import mmap as mmap_flags
import os
import stat
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import torch

from safeckpt.api import loading
from safeckpt.core.flatten import flatten
from safeckpt.core.internals.serialization import maps_by_default, skips_data
from safeckpt.core.tensors.devices import Placement, local_rank
from safeckpt.errors import UnsupportedValueError
from safeckpt.format.header import SIGNED_BYTES, is_signed
from safeckpt.integrations import hyperparameters
from safeckpt.runtime.log import logger
from safeckpt.runtime.progress import shown
from safeckpt.storage import fs
from safeckpt.storage.common.streams import SinkFile, can_seek, stream_name
from safeckpt.storage.locations import PathOrFile, open_sink, path_of
from safeckpt.tensorio import in_flight
from safeckpt.tensorio.write import background
from safeckpt.tensorio.write.flat_file import store_file

# They read their own files in ways of their own, and place each tensor themselves.
_LEFT_ALONE = ("torch", "deepspeed")
_STANDARD_PICKLERS = ("pickle", "_pickle")

_mentioned: set[str] = set()


def save(
    stock: Callable[..., None], settings: Mapping[str, Any], caller: str, /, obj: Any, f: Any, *args: Any, **kwargs: Any
) -> None:
    if _is_left_alone(caller) or skips_data() or (place := _real_file(f)) is None:
        return stock(obj, f, *args, **kwargs)
    if isinstance(place, str) and os.path.isfile(place) and not os.path.getsize(place):
        # As from NamedTemporaryFile, whose owner holds it open. It has nothing to lose, so it is not replaced.
        with open(place, "wb") as file:
            return save(stock, settings, caller, obj, file, *args, **kwargs)
    background.wait_until_written()  # or an earlier save_async could land on top of this one
    pickler = getattr(args[0] if args else kwargs.get("pickle_module"), "__name__", "pickle")
    try:
        if pickler not in _STANDARD_PICKLERS:
            raise UnsupportedValueError(f"Only {pickler} knows what its pickles hold. Leave pickle_module out.")
        flat = flatten(obj, as_pickled=True)
    except UnsupportedValueError as refusal:
        return save_pickle(lambda file: stock(obj, file, *args, **kwargs), place, refusal, settings)
    with shown("Saving", place, settings.get("progress")):
        return store_file(flat, place, {}, durable=True)


def save_pickle(
    write: Callable[[Any], None], f: PathOrFile, refusal: UnsupportedValueError, settings: Mapping[str, Any]
) -> None:
    """The fallback for what only a pickle can hold. A path is still replaced atomically."""
    name = path_of(f) or stream_name(f)
    if settings.get("strict"):
        raise refusal.with_note(f"{name} was not written. Without strict, it would be a pickle.") from None
    if path_of(f) is None:
        write(f)
    else:
        with contextlib.ExitStack() as held:
            if fs.is_local(name):
                write(held.enter_context(SinkFile(held.enter_context(open_sink(name, 0, durable=True)))))
            else:  # a store wants the size first
                write(buffer := io.BytesIO())
                SinkFile(held.enter_context(open_sink(f, buffer.tell(), durable=True))).write(buffer.getbuffer())
    if (cause := refusal.refusal or refusal.reason) not in _mentioned:
        _mentioned.add(cause)
        logger.warning("%s is a pickle, as torch writes it, and not safetensors. %s", name, refusal)


def load(
    stock: Callable[..., Any],
    settings: Mapping[str, Any],
    caller: str,
    /,
    f: Any,
    map_location: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if is_ours(f):
        is_path = isinstance(f, (str, os.PathLike))
        mmap = maps_by_default() if kwargs.get("mmap") is None else kwargs["mmap"]
        place = _absolute(f) if is_path else f
        name = place if is_path else stream_name(f)
        if skips_data():
            raise UnsupportedValueError(
                "torch.load cannot make fake tensors of a safeckpt file. Load it outside that mode, with "
                "map_location='meta'.",
                path=name,
            )
        if mmap and torch.serialization.get_default_mmap_options() == getattr(mmap_flags, "MAP_SHARED", object()):
            raise UnsupportedValueError(
                "writes through MAP_SHARED would break this file's checksums.",
                path=name,
                advice="Write it with torch.serialization.save.",
            )
        state = loading.load(place, map_location, mmap=mmap and is_path, progress=settings.get("progress"))
        return hyperparameters.decoded(state)
    if map_location is None and not _is_left_alone(caller) and local_rank() is not None and not _is_torchscript(f):
        map_location = _OwnDevice()
    return stock(f, map_location, *args, **kwargs)


def is_ours(f: Any) -> bool:
    """What cannot be looked into is left to torch, which says why."""
    if isinstance(f, (str, os.PathLike)):
        in_flight.wait_for(path := _absolute(f))
        return os.path.isfile(path) and is_signed(fs.read(path, SIGNED_BYTES))
    if isinstance(f, io.TextIOBase) or not hasattr(f, "read") or not can_seek(f):
        return False
    start = f.tell()
    head = f.read(SIGNED_BYTES)
    f.seek(start)
    return isinstance(head, bytes) and is_signed(head)


class _OwnDevice(dict[Any, Any]):
    """A dict, because torch refuses a function for tensor subclasses. It calls only `get`."""

    def __init__(self) -> None:
        self._placement = Placement(None)

    def get(self, saved: Any, _: Any = None) -> Any:
        if str(saved).partition(":")[0] in ("cpu", "meta"):
            return saved
        device = self._placement.device(str(saved))
        return device if isinstance(saved, torch.device) else str(device)


def _is_left_alone(caller: str) -> bool:
    return caller.partition(".")[0] in _LEFT_ALONE


def _absolute(path: Any) -> str:
    """torch knows neither URLs nor `~`."""
    return os.fsdecode(path) if os.path.isabs(path) else os.path.join(os.getcwd(), os.fsdecode(path))


def _real_file(f: Any) -> Any:
    """None for a buffer, a pipe or a device, and for a path that torch will refuse in its own words."""
    if isinstance(f, (str, os.PathLike)):
        path = _absolute(f)
        return (
            path
            if os.path.isfile(path) or (not os.path.exists(path) and os.path.isdir(os.path.dirname(path)))
            else None
        )
    try:
        return f if not isinstance(f, io.TextIOBase) and stat.S_ISREG(os.fstat(f.fileno()).st_mode) else None
    except (AttributeError, OSError, ValueError):  # it has no descriptor
        return None


def _is_torchscript(f: Any) -> bool:
    """torch hands those to a loader that takes no dict."""
    is_path = isinstance(f, (str, os.PathLike))
    if not (os.path.isfile(f) if is_path else hasattr(f, "read") and can_seek(f)):
        return False
    with contextlib.ExitStack() as afterwards:
        if not is_path:
            afterwards.callback(functools.partial(f.seek, f.tell()))
        try:
            return any(
                name.endswith("/constants.pkl") for name in afterwards.enter_context(zipfile.ZipFile(f)).namelist()
            )
        except zipfile.BadZipFile:
            return False
