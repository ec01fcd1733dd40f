"""Files written by `torch.save`. torch's restricted loader reads them, unless the user says to trust one."""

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
from safeckpt.core.flatten import flatten
from safeckpt.core.kinds.base import Refusal
from safeckpt.errors import TRUST, UnsafePickleError, UnsupportedValueError, some_of
from safeckpt.layouts.torch_save.archive import CUT_OR_DAMAGED, Archive, blaming_the_file
from safeckpt.layouts.torch_save.stand_ins import StandIns
from safeckpt.storage.common.interface import Source
from safeckpt.storage.common.streams import as_file
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.in_memory import MemoryPart

# Before this release, a crafted file could corrupt memory through the restricted loader (CVE-2026-24747).
_FIRST_SAFE_TORCH = "2.10"
# The older format: a magic number, a protocol, facts about the system, then the state.
_LEGACY_PICKLES = 4

_safe_globals_lock = threading.RLock()


def open_pickle(source: Source, *, zipped: bool, verify: bool, encoding: str) -> Checkpoint:
    if torch.__version__ < _FIRST_SAFE_TORCH:
        warnings.warn(
            f"{source.name} is a pickle, and the restricted loader of torch {torch.__version__} has a known hole "
            "(CVE-2026-24747). Open only files that you trust, or upgrade to torch 2.10.",
            stacklevel=2,
        )
    file = as_file(source)
    archive = Archive(source) if zipped else None
    unchecked = "this older format has no checksums" if archive is None else archive.unchecked
    if archive is not None and verify:
        archive.check()
    if archive is not None and archive.is_torchscript:
        raise UnsafePickleError(
            "this is a TorchScript program, which is code.", advice=f"If you trust it, {TRUST}.", path=source.name
        )
    stand_ins = StandIns()
    with _allowing(stand_ins.by_name):
        state, locations = _restricted_load(source, file, archive, encoding)
    if archive is None:
        source.leave_at(file.tell())
    try:
        flat = flatten(state, unpickled=stand_ins.real)
    except UnsupportedValueError as error:
        if error.refusal:
            raise Refusal(error.refusal).in_file(source.name, error.key or "") from error
        raise UnsupportedValueError(error.reason, **error.fields | {"path": source.name}) from error
    for entry, value in zip(flat.entries, flat.values, strict=True):
        if isinstance(value, Tensor):
            entry.device = locations.get(value.untyped_storage(), "cpu")
    part = MemoryPart(source.name, flat, size=source.extent(2**63) if zipped else file.tell(), unchecked=unchecked)
    return Checkpoint(source.name, "torch.save", [part], lambda _: flat.tree)


@contextlib.contextmanager
def _allowing(by_name: Mapping[str, Any]) -> Iterator[None]:
    """Add to torch's safe globals, and leave them as they were."""

    def name_of(item: Any) -> str:
        return str(item[1]) if isinstance(item, tuple) else f"{item.__module__}.{item.__qualname__}"

    serialization = torch.serialization
    with _safe_globals_lock:
        theirs = serialization.get_safe_globals()
        # Where the user has allowed one of these names too, torch would pick either at random.
        displaced = [item for item in theirs if name_of(item) in by_name]
        if displaced:
            serialization.clear_safe_globals()
            serialization.add_safe_globals([item for item in theirs if name_of(item) not in by_name])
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
        # Not torch.load, which the user or `install` may have pointed at us.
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


def _unsafe(name: str, file: IO[bytes], archive: Archive | None, error: UnpicklingError) -> UnsafePickleError:
    file.seek(0)
    try:
        if archive is None:
            classes = internals.forbidden_globals(file, _LEGACY_PICKLES)
        else:
            classes = internals.forbidden_globals(archive.pickle(), 1)
    except UnpicklingError:  # an instruction that the restricted loader lacks, which `error` names
        classes = set()
    if classes:
        return UnsafePickleError(
            f"this pickle needs {some_of(sorted(classes), 20)}, and loading those could run any code.",
            advice="weights_only=False does not change that here. If you trust the file, allow them with "
            f"torch.serialization.add_safe_globals, or {TRUST}.",
            path=name,
        )
    reason = str(error).rpartition("error:")[2].partition("Check the documentation")[0].strip()
    return UnsafePickleError(
        f"torch's restricted loader cannot read this pickle ({reason}), as with a pickle_protocol other than 2.",
        advice=f"If you trust the file, {TRUST}.",
        path=name,
    )
