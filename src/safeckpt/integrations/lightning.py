"""`SafeCheckpointIO`, for Lightning."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torch import nn

from safeckpt.api.loading import load
from safeckpt.api.saving import save, save_async
from safeckpt.core import internals
from safeckpt.core.kinds.classes import find_imported
from safeckpt.core.kinds.registry import is_registered
from safeckpt.errors import UnsupportedValueError
from safeckpt.integrations.needs import callers, framework
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.locations import PathOrFile, StorageOptions, path_of, resolve
from safeckpt.tensorio import in_flight

# The same code ships under two names, and each checks for its own class.
_PACKAGES = [name for name in ("lightning", "lightning_fabric") if importlib.util.find_spec(name)] or ["lightning"]
_BASES = [
    framework(f"{name}.fabric.plugins" if name == "lightning" else f"{name}.plugins", "lightning").CheckpointIO
    for name in _PACKAGES
]
_CheckpointIO: Any = _BASES[0]

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_TYPES = ("hparams_type", "datamodule_hparams_type")
_CLASS = "safeckpt:class"


class SafeCheckpointIO(_CheckpointIO):  # type: ignore[misc]
    """Has Lightning save and load through safeckpt. Pass it in `plugins=[...]`.

    Args:
        background: Write checkpoints while training goes on. A file then appears after its save has returned.
        progress: As for `safeckpt.save`.
        storage_options: As for `safeckpt.save`.
    """

    def __init__(
        self, *, background: bool = False, progress: bool | None = None, storage_options: StorageOptions = None
    ) -> None:
        self._storage_options = storage_options or {}
        self._background = background
        self._progress = progress
        self._saving: Future[None] | None = None
        self._to_remove: list[str] = []
        self._told: list[Any] = []
        self._mentioned: set[str] = set()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathOrFile, storage_options: Any = None) -> None:
        path = resolve(path, {**self._storage_options, **(storage_options or {})})
        self._settle()
        state = {key: self._storable(key, value) for key, value in checkpoint.items()}
        if (name := path_of(path)) is not None:
            fs.make_folder(fs.parent(fs.absolute(name)), durable=True)
        try:
            if self._background and self._caller_can_wait():
                self._saving = save_async(state, path, progress=self._progress)
            else:
                save(state, path, progress=self._progress)
        except UnsupportedValueError as error:
            if (error.key or "").startswith(_HYPERPARAMETERS):
                raise error.with_note("Or use save_hyperparameters(ignore=[...]).") from None
            raise

    def load_checkpoint(self, path: PathOrFile, map_location: Any = None, weights_only: bool | None = None) -> Any:
        """Also reads the files that Lightning wrote without safeckpt. Tensors go to the CPU, as Lightning expects."""
        self._settle()
        checkpoint = load(
            resolve(path, self._storage_options),
            "cpu" if map_location is None else map_location,
            progress=self._progress,
        )
        for key in (key for key in _HYPERPARAMETERS if key in checkpoint):
            checkpoint[key] = _rebuilt(checkpoint[key])
        for key in (key for key in _TYPES if isinstance(checkpoint.get(key), str)):
            checkpoint[key] = internals.imported("omegaconf", checkpoint[key])
        return checkpoint

    def remove_checkpoint(self, path: PathOrFile) -> None:
        """Lightning asks straight after a save, so with one in flight this waits for the next call."""
        self._to_remove.append(path_of(resolve(path, self._storage_options)) or "")
        if self._saving is None or self._saving.done():
            self._settle()

    def teardown(self) -> None:
        while self._told:
            del vars(self._told.pop())["file_exists"]
        self._settle()

    def _caller_can_wait(self) -> bool:
        """A ModelCheckpoint takes a file to be there once it is saved."""
        caller = next((each for each in callers() if hasattr(type(each), "file_exists")), None)
        if caller is None:
            return True
        if "file_exists" not in vars(caller):  # or it would give the next checkpoint the name of the one in flight
            self._told.append(caller)
            caller.file_exists = functools.partial(_exists_by_then, caller.file_exists)
        return bool(caller.save_last != "link")  # which would point at nothing after a kill

    def _settle(self) -> None:
        saving, self._saving = self._saving, None
        doomed, self._to_remove = self._to_remove, []
        if saving is not None:
            saving.result()
        for path in doomed:
            fs.remove(path)

    def _storable(self, key: str, value: Any) -> Any:
        if key in _TYPES and isinstance(value, type):  # only ever one of OmegaConf's
            return value.__name__
        if key not in _HYPERPARAMETERS or not isinstance(value, dict):
            return value
        modules = {name for name, item in value.items() if isinstance(item, nn.Module)}
        for name in modules - self._mentioned:
            logger.warning("The hyperparameter %r is a module, and is left out. Its weights are in state_dict.", name)
        self._mentioned |= modules
        return _plain({name: item for name, item in value.items() if name not in modules})


for _other in _BASES[1:]:
    _other.register(SafeCheckpointIO)


def _exists_by_then(exists: Callable[..., bool], filepath: str, trainer: Any) -> bool:
    in_flight.wait_for(filepath)
    return exists(filepath, trainer)


def _within(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: change(item) for key, item in value.items()}
    return type(value)(map(change, value)) if type(value) in (list, tuple) else value


def _is_plain_class(cls: Any) -> bool:
    return isinstance(cls, type) and (dataclasses.is_dataclass(cls) or cls.__qualname__ == "AttributeDict")


def _plain(value: Any) -> Any:
    """Dataclasses and Lightning's own dicts, as dicts that name their class."""
    cls = type(value)
    name = f"{cls.__module__}:{cls.__qualname__}"
    if not _is_plain_class(cls) or is_registered(value) or find_imported(name) is not cls:
        return _within(value, _plain)
    if isinstance(value, dict):
        return _plain({_CLASS: name, **value})
    return _plain({_CLASS: name, **{field.name: getattr(value, field.name) for field in dataclasses.fields(value)}})


def _rebuilt(value: Any) -> Any:
    value = _within(value, _rebuilt)
    if type(value) is not dict or _CLASS not in value:
        return value
    if not _is_plain_class(cls := find_imported(name := value.pop(_CLASS))):
        raise UnsupportedValueError(f"A hyperparameter needs the dataclass {name}. Import it before loading.")
    if issubclass(cls, dict):
        return cls(value)
    instance = object.__new__(cls)  # so that no code of its own runs on a file's say
    for field in dataclasses.fields(cls):
        if field.name in value:
            object.__setattr__(instance, field.name, value[field.name])
    return instance
