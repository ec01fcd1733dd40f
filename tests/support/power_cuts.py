"""A disk that keeps only what it must: the data of synced files, and the names in synced folders.

It watches the real file system. After each system call that may change it, it notes which names and
contents differ, so it knows nothing of how safeckpt goes about a save.
"""

import contextlib
import errno
import itertools
import os
import stat
from pathlib import Path

import pytest

from safeckpt.storage.common import syscalls

CALLS = [(os, name) for name in ("pwrite", "fsync", "replace", "rename", "link", "unlink", "mkdir", "rmdir")]
CALLS.append((syscalls, "exchange"))


@contextlib.contextmanager
def intercepted(around):
    with pytest.MonkeyPatch.context() as patch:
        for module, name in CALLS:
            real = getattr(module, name)
            patch.setattr(module, name, lambda *a, name=name, real=real, **k: around(name, a, lambda: real(*a, **k)))
        yield


@contextlib.contextmanager
def failing(number):
    """Fail the call of that number. Yields a list that then holds its name."""
    counter, failed = itertools.count(), []

    def around(name, _, call):
        if next(counter) == number:
            failed.append(name)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return call()

    with intercepted(around):
        yield failed


class Recording:
    def __init__(self, top, action):
        self._top = top
        self._held = {}  # open, so that no inode's number is used twice
        self._names, self._data = self._first = self._scan()
        self._events = []

        def around(name, arguments, call):
            self._look()
            result = call()
            self._look()
            if name == "fsync":
                self._events.append(("sync", os.fstat(arguments[0]).st_ino))
            return result

        with intercepted(around):
            action()
        self._look()
        for fd in self._held.values():
            os.close(fd)
        self.syncs = [number for number, (kind, _) in enumerate(self._events) if kind == "sync"]

    def _scan(self):
        names, data = {}, {}
        for path in Path(self._top).rglob("*"):
            status = path.lstat()
            if status.st_ino not in self._held:
                self._held[status.st_ino] = os.open(path, os.O_RDONLY)
            names[path.parent.stat().st_ino, path.name] = status.st_ino
            data[status.st_ino] = None if stat.S_ISDIR(status.st_mode) else path.read_bytes()
        return names, data

    def _look(self):
        names, data = self._scan()
        self._events += [("data", (inode, new)) for inode, new in data.items() if self._data.get(inode, 0) != new]
        if change := {key: names.get(key) for key in {*names, *self._names} if names.get(key) != self._names.get(key)}:
            self._events.append(("names", change))
        self._names, self._data = names, data

    def images(self, without_sync=None):
        """Each tree that a power cut could leave, with whether the action had returned by then."""
        seen = set()
        for moment in reversed(range(len(self._events) + 1)):
            for image in self._images_at(moment, without_sync):
                if image not in seen:
                    seen.add(image)
                    yield image, moment == len(self._events)

    def _images_at(self, moment, without_sync):
        written, synced = dict(self._first[1]), dict(self._first[1])
        changes, unsynced = [], {}
        for number, (kind, detail) in enumerate(self._events[:moment]):
            if kind == "data":
                written[detail[0]] = detail[1]
            elif kind == "names":
                unsynced[len(changes)] = {folder for folder, _ in detail}
                changes.append(detail)
            elif number != without_sync:
                synced[detail] = written.get(detail)
                unsynced = {n: folders - {detail} for n, folders in unsynced.items() if folders - {detail}}
        lost_data = {inode: data if data is None else synced.get(inode, b"") for inode, data in written.items()}
        for lost, data in itertools.product(subsets(list(unsynced)), (lost_data, written)):
            names = dict(self._first[0])
            for number, change in enumerate(changes):
                names |= {} if number in lost else change
            yield frozenset(walk(names, data, os.stat(self._top).st_ino, ""))


def subsets(items):
    """All of them for a few items. For many, those that are nearly empty or nearly full."""
    sizes = range(len(items) + 1) if len(items) <= 6 else (0, 1, len(items) - 1, len(items))
    return (set(chosen) for size in sizes for chosen in itertools.combinations(items, size))


def walk(names, data, folder, prefix):
    for (parent, name), inode in names.items():
        if parent == folder and inode is not None:
            yield prefix + name, data[inode]
            yield from walk(names, data, inode, f"{prefix}{name}/")


def lay_out(image, folder):
    folder.mkdir()
    for name, data in sorted(image, key=lambda item: item[0]):
        (folder / name).mkdir() if data is None else (folder / name).write_bytes(data)
    return folder
