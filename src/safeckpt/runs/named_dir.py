"""One checkpoint under a name of the user's choosing."""

import contextlib
import os
import re
from collections.abc import Iterator

from safeckpt.errors import CheckpointError
from safeckpt.format.manifest import MANIFEST
from safeckpt.runs.base import SaveDir
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common.names import RUN_LOCK, WORK_DIR, work_dir_beside
from safeckpt.storage.lock import is_abandoned


class NamedDir(SaveDir):
    is_named = True

    def __init__(self, path: str, *, work_beside: bool = False) -> None:
        self.root = fs.real(path)
        beside = self._work_dir_without_rename()
        is_inside = not work_beside and fs.exists(self.root) and not fs.is_folder(beside)  # which a killed save left
        self.work_dir = fs.join(self.root, WORK_DIR) if is_inside else beside

    def _work_dir_without_rename(self) -> str:
        return fs.join(fs.parent(self.root), work_dir_beside(os.path.basename(self.root)))

    def path(self, step: int) -> str:
        return self.root

    def paths(self) -> list[str]:
        return [self.root]

    def earlier(self) -> list[str]:
        """This one, and those beside it whose names differ only in their numbers, such as `step_500`."""
        parent, numbers = fs.parent(self.root), re.compile(r"\d+")
        stem = numbers.split(os.path.basename(self.root))
        may_list = len(stem) > 1 and (not fs.is_local(parent) or os.access(parent, os.R_OK))
        alike = [name for name in fs.names_in(parent) if numbers.split(name) == stem] if may_list else []

        def age(name: str) -> tuple[float, list[int]]:
            """The numbers may go round, as in slot_0 and slot_1."""
            with contextlib.suppress(OSError):  # which the look at its manifest will come upon too
                return fs.modified_at(fs.join(parent, name, MANIFEST)) or 0, list(map(int, numbers.findall(name)))
            return 0, []

        return [fs.join(parent, name) for name in sorted(alike, key=age, reverse=True)] if may_list else [self.root]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if fs.is_local(self.root):
            self._recover_neighbours()
        with super().locked():
            yield

    def _recover_neighbours(self) -> None:
        """The name that a killed save had, such as `step_500`, may never be saved to again."""
        parent, start = fs.parent(self.root), work_dir_beside("")
        for name in fs.names_in(parent) if os.access(parent, os.R_OK) else ():
            try:
                is_work_dir = name.startswith(start) and fs.is_folder(fs.join(parent, name))
                if is_work_dir and is_abandoned(fs.join(parent, name, RUN_LOCK)):
                    with SaveDir.locked(NamedDir(fs.join(parent, name.removeprefix(start)), work_beside=True)):
                        pass
            except (OSError, CheckpointError) as error:  # it is another user's, or in use again
                logger.info("Could not remove what a killed save left in %s: %s", fs.join(parent, name), error)
