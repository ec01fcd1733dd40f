"""The zip archive around a `torch.save` file, which can be checked without reading its pickle. No torch."""

import contextlib
import functools
import struct
import zipfile
from collections.abc import Collection, Iterator
from typing import IO, NamedTuple

from safeckpt.errors import (
    CheckpointError,
    CorruptCheckpointError,
    UnsupportedValueError,
    damaged,
    raise_if_out_of_resources,
    some_of,
)
from safeckpt.layouts.torch_save.records import TooLarge
from safeckpt.runtime import progress
from safeckpt.runtime.workers import Workers
from safeckpt.storage.common.interface import Source
from safeckpt.storage.common.streams import as_file

CUT_OR_DAMAGED = "this torch.save file is cut short or damaged"

_CRC_THREADS = 4
# Before a record's name and its extra field. It ends with their lengths.
_LOCAL_HEADER = 30


class Place(NamedTuple):
    start: int
    size: int
    crc: int | None


@contextlib.contextmanager
def blaming_the_file(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, MemoryError, Warning):
        raise
    except TooLarge as error:
        advice = "If it is not damaged, save it again with copies in the place of what is shared."
        raise CorruptCheckpointError(f"{error}.", path=name, advice=advice) from error
    except Exception as error:  # damage fails in as many ways as the zip and pickle readers have
        if isinstance(error, OSError) and error.filename is not None:
            raise
        raise_if_out_of_resources(error, name)
        raise damaged(name, f"{what} ({error}).") from error


class Archive:
    def __init__(self, source: Source) -> None:
        self._source = source
        with blaming_the_file(source.name, CUT_OR_DAMAGED):
            self.zip = zipfile.ZipFile(as_file(source))
        self._records = {member.partition("/")[2]: member for member in self.zip.namelist()}
        if "data.pkl" not in self._records:
            raise CorruptCheckpointError(
                f"this zip archive is damaged, or was not written by torch.save: it holds "
                f"{some_of(self.zip.namelist(), 3)}. If a checkpoint is among those, unpack it.",
                path=source.name,
            )
        if min(member.header_offset for member in self.zip.infolist()) > 0:  # the zip reader finds only the last
            raise CorruptCheckpointError(
                "this is several torch.save files in a row, or a damaged one.",
                path=source.name,
                advice="If it is a .distcp file of torch.distributed.checkpoint, pass its folder.",
            )
        self.is_torchscript = "constants.pkl" in self._records
        has_crcs = any(member.CRC for member in self.zip.infolist())
        self.unchecked = None if has_crcs else "it was saved with its CRCs turned off"

    def pickle(self) -> IO[bytes]:
        return self.zip.open(self._records["data.pkl"])

    @property
    def names(self) -> Collection[str]:
        return self._records

    def place_of(self, name: str) -> Place:
        """Where a record's bytes lie."""
        member = self.zip.getinfo(self._records[name])
        if member.compress_type != zipfile.ZIP_STORED:
            advice = "Use the file as torch.save wrote it."
            raise UnsupportedValueError("it was compressed again.", path=self._source.name, advice=advice)
        start = member.header_offset + _LOCAL_HEADER
        if member.file_size:  # ZeRO-3 has hundreds of empty ones, and in a store each read is a request
            start += sum(struct.unpack("<HH", self._source.read(start - 4, 4)))
        if self._source.extent(start + member.file_size) < start + member.file_size:
            raise ValueError(f"record {member.filename!r} passes the end")
        return Place(start, member.file_size, None if self.unchecked else member.CRC)

    def check(self) -> None:
        """Check the CRCs, which torch does not."""
        members = [] if self.unchecked else self.zip.infolist()
        progress.expect(sum(member.file_size for member in members))
        with Workers(_CRC_THREADS if self._source.concurrent and not self._source.distant else 0) as workers:
            for job in [workers.submit(functools.partial(self._check, member)) for member in members]:
                progress.advance(job.result())

    def _check(self, member: zipfile.ZipInfo) -> int:
        what = f"record {member.filename!r} is damaged"
        with blaming_the_file(self._source.name, what), self.zip.open(member) as record:
            # torch would take such a record for a folder, and leave its tensor uninitialized.
            if member.external_attr & 0x10 and member.file_size:
                raise ValueError("it is marked as a folder")
            while record.read(1 << 20):
                pass
        return member.file_size
