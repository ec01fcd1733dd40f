"""A process as one node of several, on a mount whose locks do not reach the others."""

import socket

from safeckpt.storage import lock, lock_holder
from safeckpt.storage.common import syscalls


def as_node(patch, name, *, beat=0.05, expiry=0.5):
    """As with Lustre's `localflock` or NFS's `nolock`, every flock succeeds."""
    patch.setattr(syscalls, "try_lock", lambda fd: True)
    patch.setattr(socket, "gethostname", lambda: name)
    patch.setattr(lock_holder, "_process_space", lambda: name)
    hurry(patch, beat, expiry)


def hurry(patch, beat=0.05, expiry=0.5):
    for name, seconds in {"BEAT_SECONDS": beat, "EXPIRY_SECONDS": expiry, "_PATIENCE_SECONDS": expiry}.items():
        patch.setattr(lock, name, seconds)
