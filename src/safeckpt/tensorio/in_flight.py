"""Where this process is saving in the background, for readers that import no torch."""

import concurrent.futures
import os

from safeckpt.runtime.forks import in_forked_child
from safeckpt.storage import fs

_latest: list[tuple[str, concurrent.futures.Future[None]]] = []


def _as_folder(path: str) -> str:
    return f"{fs.real(path).replace(os.sep, '/').rstrip('/')}/"


def note(path: str, saving: concurrent.futures.Future[None]) -> None:
    _latest[:] = [(_as_folder(path), saving)]


def wait_for(path: str) -> None:
    """So that a read which follows a save finds that save, at, within or around `path`."""
    for theirs, saving in list(_latest):
        ours = _as_folder(path)
        if ours.startswith(theirs) or theirs.startswith(ours):
            concurrent.futures.wait([saving])


in_forked_child(_latest.clear)
