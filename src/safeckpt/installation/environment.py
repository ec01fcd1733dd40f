"""How `safeckpt run` reaches every Python process that its command starts."""

import os
from collections.abc import Mapping

from safeckpt.installation.installing import Installation

# DeepSpeed's launcher passes variables that start with PYTHON on to the other nodes.
VARIABLE = "PYTHON_SAFECKPT_RUN"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_MIRROR = ",mirror="
_FLAGS = ("strict", "resume", "background", "incremental")

_started: list[Installation] = []


def for_children(flags: Mapping[str, bool], mirror: str | None) -> dict[str, str]:
    settings = ",".join(["on", *(name for name in _FLAGS if flags[name])]) + (_MIRROR + mirror if mirror else "")
    others = os.environ.get("PYTHONPATH", "")
    path = [_STARTUP, *(each for each in others.split(os.pathsep) if others and each != _STARTUP)]
    return {**os.environ, VARIABLE: settings, "PYTHONPATH": os.pathsep.join(path)}


def start() -> None:
    """At the start of an interpreter. Both `sitecustomize` and the package's .pth file call it."""
    flags, _, mirror = os.environ.get(VARIABLE, "").partition(_MIRROR)
    if flags and not _started:
        chosen = {name: name in flags.split(",") for name in _FLAGS}
        _started.append(Installation(mirror=mirror, resumes_once=chosen["resume"], **chosen))
