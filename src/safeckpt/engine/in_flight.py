"""Where this process is saving in the background, for readers that import no torch."""

import concurrent.futures
import os

_latest: list[tuple[str, concurrent.futures.Future[None]]] = []


def note(path: str, saving: concurrent.futures.Future[None]) -> None:
    _latest[:] = [(os.path.join(os.path.realpath(path), ""), saving)]


def wait_for(path: str) -> None:
    """So that a read which follows a save finds that save, at, within or around `path`."""
    for theirs, saving in list(_latest):
        ours = os.path.join(os.path.realpath(path), "")
        if ours.startswith(theirs) or theirs.startswith(ours):
            concurrent.futures.wait([saving])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_latest.clear)
