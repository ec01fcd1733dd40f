"""The room that checkpoints take, where incremental saves have linked a file into several."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping

from safeckpt.storage import fs


def room_of(paths: list[str]) -> dict[str, int]:
    """The bytes in each file or folder."""
    files = {path: [path, *(fs.join(path, name) for name in fs.files_in(path))] for path in paths}
    return {path: sum(filter(None, fs.for_each(fs.size_of, held))) for path, held in files.items()}


class Links:
    """The files with several names, as they are now, among the `names` in each folder. A store has none."""

    def __init__(self, names: Mapping[str, Iterable[str]]) -> None:
        self._folders: dict[tuple[int, int], list[str]] = defaultdict(list)
        self._status: dict[tuple[int, int], os.stat_result] = {}
        for folder in filter(fs.is_local, names):
            for name in names[folder]:
                with contextlib.suppress(FileNotFoundError):  # a live run has just removed it
                    if (status := os.lstat(os.path.join(folder, name))).st_nlink > 1:
                        self._folders[file := (status.st_dev, status.st_ino)].append(folder)
                        self._status[file] = status

    @classmethod
    def within(cls, folders: Iterable[str]) -> "Links":
        return cls({folder: fs.files_in(folder) for folder in folders if fs.is_local(folder)})

    def used(self, sizes: Mapping[str, int]) -> int:
        """By all the folders, which have these `sizes`."""
        repeated = (self._status[file].st_size * (len(folders) - 1) for file, folders in self._folders.items())
        return sum(sizes.values()) - sum(repeated)

    def freed(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """By removing each of the folders in `sizes`, in turn. A file's room is freed with the last of its names."""
        freed = dict(sizes)
        for file, folders in self._folders.items():
            going = [folder for folder in folders if folder in sizes]
            for folder in going[: -1 if len(going) == self._status[file].st_nlink else None]:
                freed[folder] = max(0, freed[folder] - self._status[file].st_size)
        return freed


def freed_by_removing(paths: list[str]) -> dict[str, int]:
    return Links.within(paths).freed(room_of(paths))
