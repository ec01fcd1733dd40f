"""Files written by `torch.save`. torch's restricted loader reads them. Of one that it refuses, the rest is read."""

import contextlib
import threading
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pickle import UnpicklingError
from typing import IO, Any

import torch
from torch import Tensor

from safeckpt.core import internals
from safeckpt.core.flat import Flat
from safeckpt.core.flatten import flatten
from safeckpt.core.kinds.base import Refusal
from safeckpt.errors import TRUST, CheckpointError, UnsafePickleError, UnsupportedValueError, some_of
from safeckpt.layouts.torch_save.archive import CUT_OR_DAMAGED, Archive, blaming_the_file
from safeckpt.layouts.torch_save.contents import Contents
from safeckpt.layouts.torch_save.stand_ins import StandIns, name_of_safe_global
from safeckpt.layouts.torch_save.values import needing_code, value_in
from safeckpt.runtime.log import logger
from safeckpt.storage.common.interface import Source
from safeckpt.storage.common.streams import as_file
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.in_memory import as_checkpoint

# Before this release, a crafted file could corrupt memory through the restricted loader (CVE-2026-24747).
_FIRST_SAFE_TORCH = "2.10"
# The older format: a magic number, a protocol, facts about the system, then the state.
_LEGACY_PICKLES = 4

_safe_globals_lock = threading.RLock()


def open_pickle(source: Source, *, zipped: bool, verify: bool, encoding: str) -> Checkpoint:
    archive = Archive(source) if zipped else None
    if archive is not None and verify:
        archive.check()
    if archive is not None and archive.is_torchscript:
        raise UnsafePickleError(
            "this is a TorchScript program, which is code.", advice=f"If you trust it, {TRUST}.", path=source.name
        )
    contents = Contents(source, archive, None)  # which refuses what would keep torch's loader busy for ever
    if any(name.endswith(".DTensor") for name in contents.pickle.names):  # torch would look for its process group
        flat = _readable_part(contents)
    else:
        try:
            flat = _loaded_by_torch(source, archive, encoding)
        except (UnsafePickleError, UnsupportedValueError) as error:
            flat = _readable_part_or(error, contents)
    if archive is None:
        source.leave_at(contents.size)
    if flat.reduced:
        kinds = some_of([f"{cls} at {path or 'the top'}" for path, cls in flat.reduced.items()], 3)
        logger.warning("%s: %s is read as its state_dict(), and not as an object.", source.name, kinds)
    return as_checkpoint(source.name, "torch.save", flat, size=contents.size, unchecked=contents.unchecked)


def _readable_part_or(error: CheckpointError, contents: Contents) -> Flat:
    if contents.pickle.protocol == 2:
        with contextlib.suppress(UnsafePickleError, UnsupportedValueError):  # `error` says more
            if (flat := _readable_part(contents)).entries or not flat.unreadable:
                return flat
    raise error


def _readable_part(contents: Contents) -> Flat:
    stand_ins = StandIns()
    return flattened(value_in(contents, stand_ins), stand_ins, contents.name)


def flattened(state: Any, stand_ins: StandIns, name: str) -> Flat:
    try:
        return flatten(state, unpickled=stand_ins.real)
    except UnsupportedValueError as error:
        if error.refusal:
            raise Refusal(error.refusal).in_file(name, error.key or "") from error
        raise UnsupportedValueError(error.reason, **error.fields | {"path": name}) from error


def _loaded_by_torch(source: Source, archive: Archive | None, encoding: str) -> Flat:
    if torch.__version__ < _FIRST_SAFE_TORCH:
        warnings.warn(
            f"{source.name} is a pickle, and the restricted loader of torch {torch.__version__} has a known hole "
            "(CVE-2026-24747). Open only files that you trust, or upgrade to torch 2.10.",
            stacklevel=3,
        )
    stand_ins = StandIns()
    with _allowing(stand_ins.by_name):
        state, locations = _restricted_load(source, as_file(source), archive, encoding)
    flat = flattened(state, stand_ins, source.name)
    for entry, value in zip(flat.entries, flat.values, strict=True):
        if isinstance(value, Tensor):
            entry.device = locations.get(value.untyped_storage(), "cpu")
    return flat


@contextlib.contextmanager
def _allowing(by_name: Mapping[str, Any]) -> Iterator[None]:
    """Add to torch's safe globals, and leave them as they were."""
    serialization = torch.serialization
    with _safe_globals_lock:
        theirs = serialization.get_safe_globals()
        # Where the user has allowed one of these names too, torch would pick either at random.
        displaced = [item for item in theirs if name_of_safe_global(item) in by_name]
        if displaced:
            serialization.clear_safe_globals()
            serialization.add_safe_globals([item for item in theirs if name_of_safe_global(item) not in by_name])
        try:
            with serialization.safe_globals([(value, name) for name, value in by_name.items()]):
                yield
        finally:
            serialization.add_safe_globals(displaced)


def _restricted_load(
    source: Source, file: IO[bytes], archive: Archive | None, encoding: str
) -> tuple[Any, dict[Any, str]]:
    """The state, on the CPU, and the device that each of its storages was saved from."""
    locations: dict[Any, str] = {}

    def note_location(storage: Any, location: str) -> Any:
        locations[storage.untyped()] = location
        return storage

    # torch maps a record's bytes as they lie, so a file that was compressed again would give noise.
    stored = archive is not None and all(
        member.compress_type == zipfile.ZIP_STORED for member in archive.zip.infolist()
    )
    path = source.reopenable_path() if stored else None

    def load(map_location: Any) -> Any:
        file.seek(0)
        options = {} if encoding == "utf-8" else {"encoding": encoding}
        # Not torch.load, which the user may have pointed at us.
        return torch.serialization.load(path or file, map_location, weights_only=True, mmap=bool(path), **options)

    with blaming_the_file(source.name, CUT_OR_DAMAGED):
        try:
            try:
                return load(note_location), locations
            except RuntimeError as error:
                if "Callable map_location not supported" not in str(error):
                    raise
                return load("cpu"), {}  # torch's rule for tensor subclasses and for tensors from XLA
        except UnpicklingError as error:
            raise _unsafe(source.name, file, archive, error) from error
        except UnicodeDecodeError as error:
            raise ValueError(f"{error}. If Python 2 wrote it, pass encoding='latin1'") from error


def _unsafe(name: str, file: IO[bytes], archive: Archive | None, error: UnpicklingError) -> CheckpointError:
    file.seek(0)
    try:
        if archive is None:
            classes = internals.forbidden_globals(file, _LEGACY_PICKLES)
        else:
            classes = internals.forbidden_globals(archive.pickle(), 1)
    except UnpicklingError:  # an instruction that the restricted loader lacks, which `error` names
        classes = set()
    if classes:
        return needing_code(sorted(classes)).error(name)
    reason = str(error).rpartition("error:")[2].partition("Check the documentation")[0].strip()
    return UnsafePickleError(
        f"torch's restricted loader cannot read this pickle ({reason}), as with a pickle_protocol other than 2.",
        advice=f"If you trust the file, {TRUST}.",
        path=name,
    )
