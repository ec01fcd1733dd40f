"""`SafeCheckpointIO`."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from safeckpt.api.loading import load
from safeckpt.api.saving import save, save_async
from safeckpt.distributed.rank_groups import DEFAULT_TIMEOUT
from safeckpt.integrations import hyperparameters
from safeckpt.integrations.lightning import sharded
from safeckpt.integrations.lightning.packages import CheckpointIO
from safeckpt.integrations.needs import callers
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.locations import PathOrFile, StorageOptions, path_of, resolve
from safeckpt.tensorio import in_flight
from safeckpt.training.run import RunOptions


class SafeCheckpointIO(CheckpointIO):  # type: ignore[misc]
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
        path = self.resolved(path, storage_options)
        self._settle()
        if (name := path_of(path)) is not None:
            fs.make_folder(fs.parent(fs.absolute(name)), durable=True)
        self._write(checkpoint, path)

    def _write(self, checkpoint: dict[str, Any], path: PathOrFile) -> None:
        if self._background and self._caller_can_wait():
            self._saving = save_async(self.storable(checkpoint), path, progress=self._progress)
        else:
            save(self.storable(checkpoint), path, progress=self._progress)

    def load_checkpoint(self, path: PathOrFile, map_location: Any = None, weights_only: bool | None = None) -> Any:
        """Also reads the files that Lightning wrote without safeckpt. Tensors go to the CPU, as Lightning expects."""
        self._settle()
        return read(self.resolved(path), "cpu" if map_location is None else map_location, self._progress)

    def resolved(self, path: PathOrFile, storage_options: Any = None) -> Any:
        return resolve(path, {**self._storage_options, **(storage_options or {})})

    @property
    def run_options(self) -> RunOptions:
        """For a sharded strategy. Its saves stay in the foreground, since only rank 0 hears when to wait for one."""
        return RunOptions(False, DEFAULT_TIMEOUT, self._progress)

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
            sharded.remove(path) if fs.is_folder(path) and not fs.is_link(path) else fs.remove(path)

    def check_early(self, checkpoint: dict[str, Any], *, writes_folders: bool) -> None:
        """Raise now for what the first save would refuse."""
        self.storable(checkpoint)

    def storable(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return hyperparameters.encoded(checkpoint, leave_out=self._mention)

    def _mention(self, name: str, cause: str) -> None:
        if name not in self._mentioned:
            self._mentioned.add(name)
            logger.warning("The hyperparameter %r is left out, so pass it to load_from_checkpoint. %s", name, cause)


def _exists_by_then(exists: Callable[..., bool], filepath: str, trainer: Any) -> bool:
    in_flight.wait_for(filepath)
    return exists(filepath, trainer)


def read(path: PathOrFile, map_location: Any, progress: bool | None = None) -> Any:
    """A checkpoint as Lightning has it in memory."""
    if sharded.is_stock(path):
        return sharded.without_optimizers(path, map_location)
    checkpoint = load(path, map_location, progress=progress)
    return hyperparameters.decoded(sharded.joined(checkpoint) if sharded.is_ours(path) else checkpoint)
