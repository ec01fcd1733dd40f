"""What a lock file says of its holder, and what can be told from that without waiting.

It has three lines: the process and its host, a random token, and JSON that changes at each renewal.
"""

import json
import os
import secrets
import socket
import time
from typing import Any

from safeckpt.storage.common.interface import Seen

# Further apart than this, no two hosts' clocks are.
_SURELY_OVER_SECONDS = 900.0

held_here: set[str] = set()
"""The holders that are in this process."""


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def new_holder() -> str:
    return f"{this_process()}\n{secrets.token_hex(8)}"


def record_of(holder: str, step: int | None, file: str = "") -> bytes:
    """`step` is that of a checkpoint which the holder needs. `file` tells the lock file from a copy of it."""
    facts = {"time": time.time(), "space": _process_space(), "pid": os.getpid(), "start": _start_of(os.getpid())}
    return f"{holder}\n{json.dumps(facts | {'file': file, 'step': step})}\n".encode()


def holder_in(seen: Seen | None) -> str:
    return "\n".join((seen.content if seen else b"").decode(errors="replace").split("\n")[:2])


def process_in(seen: Seen | None) -> str:
    return holder_in(seen).partition("\n")[0]


def step_in(seen: Seen | None) -> int | None:
    try:
        return None if seen is None else int(json.loads(seen.content.split(b"\n")[2])["step"])
    except (ValueError, LookupError, TypeError):
        return None


def has_ended(seen: Seen, *, is_unlocked: bool = False) -> bool:
    """Whether the holder is surely gone. `is_unlocked` says that no process on this host has the file locked."""
    ours, is_on_this_host = _process_space(), process_in(seen).endswith(f" on {socket.gethostname()}")
    try:
        facts: Any = json.loads(seen.content.split(b"\n")[2])
        if time.time() - facts["time"] > _SURELY_OVER_SECONDS:
            return True
        if not ours or facts["space"] != ours:
            return is_unlocked and is_on_this_host and facts["space"].split()[:1] == ours.split()[:1]
        if facts.get("file") and facts["file"] != seen.version:
            return True
        if facts["pid"] == os.getpid():
            return holder_in(seen) not in held_here
        return (start := _start_of(facts["pid"])) is None or start != facts.get("start", start)
    except (ValueError, LookupError, TypeError, AttributeError):  # cut short, or from 0.1.0
        return is_unlocked and (is_on_this_host or not seen.content.strip(b"\0"))


def _process_space() -> str:
    """The running kernel and the namespace: the same only for processes that can see each other."""
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def _start_of(pid: int) -> int | None:
    """When the process began, which tells it from a later one with its number. None if it has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state, *fields = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in (b"Z", b"X") else int(fields[18])
