"""Every name that safeckpt puts beside a checkpoint. They are format: a later release recovers what a kill has left."""

import os
import re
import secrets
import socket

import xxhash

RUN_LOCK = ".safeckpt-run.lock"
WEIGHTS_LOCK = ".safeckpt.lock"
WORK_DIR = "_safeckpt"
"""In a folder that a framework owns. Hub uploads skip names that start with an underscore."""
QUARANTINE = "set-aside"
INCOMING = ".safeckpt-incoming"
"""A committed checkpoint that is about to replace the files around it."""
UNFINISHED = ".safeckpt-unfinished"
"""Where nothing can be renamed, this file is in a checkpoint's folder while that is written or removed."""
PENDING = ".safeckpt-pending-"
"""Before a file's name: a note that says which whole file is being copied over it."""
PIN = ".safeckpt-pinned"
"""In a checkpoint that no retention may remove."""

TEMPORARY_FILE = re.compile(r"\.safeckpt-(?P<host>[0-9a-f]{8})-[0-9a-f]{16}\.tmp")
SCRATCH_FOLDER = re.compile(r"_safeckpt-(?:(?P<owner>[0-9a-f]{8}-[0-9a-f]{16})|[a-z0-9_]{8})")
"""Where another library writes files for us to copy. It is in use while the temporary file of its name is."""
HIDDEN_FOLDER = re.compile(r"\.safeckpt-(?P<stage>new|replaced|old)-(?P<step>[0-9]+)-[0-9a-f]{16}")
"""A checkpoint that is being written, is being swapped for a new one of its step, or is being removed."""


def this_host() -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(socket.gethostname()))


def temporary_file() -> str:
    return f".safeckpt-{this_host()}-{secrets.token_hex(8)}.tmp"


def scratch_folder(temporary: str) -> str:
    return "_" + temporary.removeprefix(".").removesuffix(".tmp")


def temporary_file_of(scratch: str) -> str:
    return f".{scratch.removeprefix('_')}.tmp"


def hidden_folder(stage: str, step: int) -> str:
    return f".safeckpt-{stage}-{step}-{secrets.token_hex(8)}"


def work_dir_beside(name: str) -> str:
    """For a checkpoint under a name of the user's choosing."""
    return f".safeckpt-{name}"
