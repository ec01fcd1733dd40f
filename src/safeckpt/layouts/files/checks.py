"""Checking all that can be checked of one file, and going on past what is damaged. No torch but for pickles."""

from collections.abc import Callable, Iterable

from safeckpt.errors import CorruptCheckpointError, Problem, UnsafePickleError, UnsupportedValueError
from safeckpt.format.index import parse_index
from safeckpt.format.limits import MAX_HEADER_BYTES
from safeckpt.layouts.files.opener import kind_of, opened
from safeckpt.layouts.torch_save.archive import Archive
from safeckpt.storage import fs
from safeckpt.storage.locations import PathOrFile, open_source, path_of
from safeckpt.tensorio.read.checkpoint import Checkpoint, OnDamage


def unchecked(path: str | None, reason: str) -> Problem:
    return Problem("unchecked", path, reason, is_warning=True)


def file_problems(
    f: PathOrFile, *, read_values: bool, read: Callable[[Checkpoint, OnDamage], Iterable[Problem]] | None = None
) -> list[Problem]:
    """Of one file, or an index with its shards. `read` takes the place of reading every byte."""
    found: list[Problem] = []

    def note(damage: CorruptCheckpointError) -> None:
        found.append(damage.problem)

    def check(f: PathOrFile, read: Callable[[Checkpoint, OnDamage], Iterable[Problem]] | None) -> bool:
        try:
            with opened(f, verify=read_values) as checkpoint:
                for part in (part for part in checkpoint.parts if part.unchecked):
                    found.append(unchecked(part.name, f"{part.unchecked}, so its values were not checked."))
                for error in list(checkpoint.unreadable.values())[:1]:
                    found.append(unchecked(error.path, f"{error.reason} Only its CRCs, if it has any, were checked."))
                if read is not None:
                    found.extend(list(read(checkpoint, note)))
                elif read_values:
                    checkpoint.check(note)
            return True
        except CorruptCheckpointError as error:
            note(error)
        except (UnsafePickleError, UnsupportedValueError) as error:
            found.append(unchecked(error.path, f"{error.reason} Only its CRCs, if it has any, were checked."))
        return False

    # Opening an index stops at the first shard that it cannot open.
    for shard in () if check(f, read) else _shards_of(f):
        check(shard, None)
    return found


def archive_problems(path: str, *, read_values: bool) -> list[Problem]:
    """Of a pickle whose contents are of no interest, which spares importing torch."""
    try:
        with open_source(path) as source:
            archive = Archive(source) if kind_of(source) == "zip" else None
            if archive is not None and read_values:
                archive.check()
    except CorruptCheckpointError as error:
        return [error.problem]
    except UnsafePickleError:
        archive = None
    if archive is None:  # which may be empty, or cut short
        return file_problems(path, read_values=read_values)
    return [unchecked(path, f"{archive.unchecked}, so its values were not checked.")] if archive.unchecked else []


def _shards_of(f: PathOrFile) -> list[str]:
    if (path := path_of(f)) is None or not fs.is_file(path):
        return []
    try:
        with open_source(path) as source:
            content = source.read(0, source.extent(MAX_HEADER_BYTES)) if kind_of(source) == "index" else None
        shards = [] if content is None else parse_index(path, content).shards
    except (CorruptCheckpointError, UnsafePickleError):  # which opening it has reported
        return []
    return list(filter(fs.is_file, (fs.join(fs.parent(path), name) for name in shards)))
