"""One checkpoint under a name of the user's choosing."""

import os

from safeckpt.runs.base import SaveDir
from safeckpt.storage import fs
from safeckpt.storage.common.names import WORK_DIR, work_dir_beside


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
