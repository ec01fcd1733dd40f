"""A torch.save file of either format, as a parsed pickle and the storages that it refers to. No torch."""

import io
import struct
from collections.abc import Collection

from safeckpt.errors import UnsupportedValueError
from safeckpt.format.dtypes import DTYPES
from safeckpt.format.limits import MAX_PICKLE_BYTES
from safeckpt.layouts.torch_save.archive import CUT_OR_DAMAGED, Archive, Place, blaming_the_file
from safeckpt.layouts.torch_save.records import Global, Parsed
from safeckpt.layouts.torch_save.stored import Storage
from safeckpt.storage.common.interface import Source
from safeckpt.storage.common.streams import Window, as_file

_OLD_NAMES = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Long": "int64"}
_OLD_NAMES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool", "Untyped": "uint8"}
_OLD_NAMES |= {"ComplexDouble": "complex128", "ComplexFloat": "complex64"}
_QUANTIZED_SIZES = {"QInt32": 4}


def dtype_of_storage(cls: Global) -> str | None:
    return _OLD_NAMES.get(_stem(cls))


def _stem(cls: Global) -> str:
    return cls.name.rpartition(".")[2].removesuffix("Storage")


class Contents:
    def __init__(self, source: Source, archive: Archive | None, checked: set[tuple[str, int]] | None) -> None:
        """`archive` is None for the older format. `checked` is as for `Storage`."""
        self.name, self._source, self._archive, self._checked = source.name, source, archive, checked
        self._storages: dict[str, Storage] = {}
        self.unchecked = "this older format has no checksums" if archive is None else archive.unchecked
        with blaming_the_file(source.name, CUT_OR_DAMAGED):
            if archive is None:
                self._read_legacy()
            else:
                self.pickle, self.size = self._parsed(archive), source.extent(2**63)

    def _parsed(self, archive: Archive) -> Parsed:
        is_stored = not any(member.compress_type for member in archive.zip.infolist())
        content = self._record("data.pkl") if is_stored else archive.pickle().read(MAX_PICKLE_BYTES)
        return Parsed(io.BytesIO(content))

    def _read_legacy(self) -> None:
        """A magic number, a protocol, facts about the system, the state, its storages' keys, and their bytes."""
        file = as_file(self._source)
        *_, self.pickle, keys = (Parsed(file) for _ in range(5))
        classes = {each.id[2]: each.id[1] for each in self.pickle.persistent if each.id[0] == "storage"}
        self.size = file.tell()
        for key in keys.value:
            dtype = dtype_of_storage(classes[key])
            itemsize = DTYPES[dtype].itemsize if dtype else _QUANTIZED_SIZES.get(_stem(classes[key]), 1)
            file.seek(self.size)
            size = struct.unpack("<Q", file.read(8))[0] * itemsize
            self._add(f"data/{key}", Place(self.size + 8, size, None))
            self.size += 8 + size
            if self._source.extent(self.size) < self.size:
                raise ValueError("a tensor passes the end")

    @property
    def names(self) -> Collection[str]:
        """Of all its records."""
        return self._storages if self._archive is None else self._archive.names

    def storage(self, name: str) -> Storage:
        if name not in self._storages and self._archive is not None:
            self._add(name, self._archive.place_of(name))
        return self._storages[name]

    def _add(self, name: str, place: Place) -> None:
        origin = self._source.start if isinstance(self._source, Window) else 0
        self._storages[name] = Storage(self._source, name, *place, self._checked, (self.name, origin + place.start))

    def _record(self, name: str) -> bytearray:
        self.storage(name).read_into(memoryview(content := bytearray(self.storage(name).size)), 0)
        return content

    def require_little_endian(self) -> None:
        if "byteorder" in self.names and self._record("byteorder") != b"little":
            advice = "Load it with torch on this machine, and save it again."
            raise UnsupportedValueError("a big-endian machine wrote it.", path=self.name, advice=advice)
