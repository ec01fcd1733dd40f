"""Files written by `torch.save`. This is the only module that reads a pickle, and torch's restricted loader does it."""

import contextlib
import functools
import io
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
from safeckpt.engine.checkpoint import Checkpoint
from safeckpt.engine.foreign.stand_ins import StandIns
from safeckpt.engine.in_memory import MemoryPart
from safeckpt.engine.workers import Workers
from safeckpt.errors import RESTORE, CorruptCheckpointError, UnsafePickleError, UnsupportedValueError, some_of
from safeckpt.storage.base import Source
from safeckpt.storage.streams import SourceFile

# Before this release, a crafted file could corrupt memory through the restricted loader (CVE-2026-24747).
_FIRST_SOUND_TORCH = "2.10"
# The older format: a magic number, a protocol, facts about the system, then the state.
_LEGACY_PICKLES = 4
_CRC_THREADS = 4

_safe_globals_lock = threading.RLock()


def open_pickle(source: Source, *, zipped: bool, verify: bool, encoding: str) -> Checkpoint:
    if torch.__version__ < _FIRST_SOUND_TORCH:
        warnings.warn(
            f"{source.name} is a pickle, and the restricted loader of torch {torch.__version__} has a known hole "
            "(CVE-2026-24747). Open only files that you trust, or upgrade to torch 2.10.",
            stacklevel=2,
        )
    file = io.BufferedReader(SourceFile(source))
    archive = _open_archive(source.name, file) if zipped else None
    unchecked = "this older format has no checksums" if archive is None else _check(source, archive, verify)
    stand_ins = StandIns()
    with _allowing(stand_ins.by_name):
        state, locations = _restricted_load(source, file, archive, encoding)
    if archive is None:
        source.leave_at(file.tell())
    try:
        flat = flatten(state, unpickled=stand_ins.real)
    except UnsupportedValueError as error:
        raise UnsupportedValueError(f"{source.name}: {str(error).replace('Cannot save', 'cannot load', 1)}") from error
    for entry, value in zip(flat.entries, flat.values, strict=True):
        if isinstance(value, Tensor):
            entry.device = locations.get(value.untyped_storage(), "cpu")
    part = MemoryPart(source.name, flat, size=source.extent(2**63) if zipped else file.tell(), unchecked=unchecked)
    return Checkpoint(source.name, "torch.save", [part], lambda _: flat.tree)


@contextlib.contextmanager
def _blaming_the_file(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except (UnsafePickleError, CorruptCheckpointError, MemoryError, Warning):
        raise
    except Exception as error:  # damage fails in as many ways as the zip and pickle readers have
        if isinstance(error, OSError) and error.filename is not None:
            raise
        raise CorruptCheckpointError(f"{name}: {what} ({error}). {RESTORE}") from error


def _open_archive(name: str, file: IO[bytes]) -> zipfile.ZipFile:
    with _blaming_the_file(name, "this torch.save file is cut short or damaged"):
        archive = zipfile.ZipFile(file)
    records = {member.partition("/")[2] for member in archive.namelist()}
    if "data.pkl" not in records:
        raise CorruptCheckpointError(
            f"{name}: this zip archive is damaged, or was not written by torch.save: it holds "
            f"{some_of(archive.namelist(), 3)}. If a checkpoint is among those, unpack it."
        )
    if "constants.pkl" in records:
        raise UnsafePickleError(
            f"{name}: this is a TorchScript program, which is code. If you trust it, run "
            "safeckpt.save(torch.jit.load(path).state_dict(), new_path)."
        )
    return archive


def _check(source: Source, archive: zipfile.ZipFile, verify: bool) -> str | None:
    """Check the archive's CRCs, which torch does not. Returns why they cannot be checked, if so."""
    if not any(member.CRC for member in archive.infolist()):
        return "it was saved with its CRCs turned off"

    def check(member: zipfile.ZipInfo) -> None:
        with _blaming_the_file(source.name, f"record {member.filename!r} is damaged"), archive.open(member) as record:
            # torch would take such a record for a folder, and leave its tensor uninitialized.
            if member.external_attr & 0x10 and member.file_size:
                raise ValueError("it is marked as a folder")
            while record.read(1 << 20):
                pass

    if verify:
        with Workers(_CRC_THREADS if source.concurrent else 0) as workers:
            for job in [workers.submit(functools.partial(check, member)) for member in archive.infolist()]:
                job.result()
    return None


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
    source: Source, file: IO[bytes], archive: zipfile.ZipFile | None, encoding: str
) -> tuple[Any, dict[Any, str]]:
    """The state, on the CPU, and the device that each of its storages was saved from."""
    locations: dict[Any, str] = {}

    def note_location(storage: Any, location: str) -> Any:
        locations[storage.untyped()] = location
        return storage

    # torch maps a record's bytes as they lie, so a file that was compressed again would give noise.
    stored = archive is not None and all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
    path = source.reopenable_path() if stored else None

    def load(map_location: Any) -> Any:
        file.seek(0)
        options = {} if encoding == "utf-8" else {"encoding": encoding}
        return torch.load(path or file, map_location, weights_only=True, mmap=path is not None, **options)

    with _blaming_the_file(source.name, "this torch.save file is cut short or damaged"):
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


def _unsafe(name: str, file: IO[bytes], archive: zipfile.ZipFile | None, error: UnpicklingError) -> UnsafePickleError:
    file.seek(0)
    try:
        if archive is None:
            classes = internals.forbidden_globals(file, _LEGACY_PICKLES)
        else:
            (record,) = (member for member in archive.namelist() if member.partition("/")[2] == "data.pkl")
            classes = internals.forbidden_globals(archive.open(record), 1)
    except UnpicklingError:  # an instruction that the restricted loader lacks, which `error` names
        classes = set()
    convert = "read it with torch.load(path, weights_only=False), and give the entries you need to safeckpt.save"
    if classes:
        return UnsafePickleError(
            f"{name}: this pickle needs {some_of(sorted(classes), 20)}, and loading those could run any code. "
            "weights_only=False does not change that here. If you trust the file, allow them with "
            f"torch.serialization.add_safe_globals, or convert it once: {convert}."
        )
    reason = str(error).rpartition("error:")[2].partition("Check the documentation")[0].strip()
    return UnsafePickleError(
        f"{name}: torch's restricted loader cannot read this pickle ({reason}), as with a pickle_protocol "
        f"other than 2. If you trust the file, convert it once: {convert}."
    )
