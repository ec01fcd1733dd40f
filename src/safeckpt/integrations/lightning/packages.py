"""The same code ships under two names, and each checks for its own classes."""

import importlib.util
import sys
from typing import Any

from safeckpt.integrations.needs import framework

FABRICS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def _first() -> str:
    """One that is in use already, since each takes seconds to import."""
    installed = (name for name, fabric in FABRICS.items() if importlib.util.find_spec(fabric.partition(".")[0]))
    return next((name for name in FABRICS if name in sys.modules), None) or next(installed, "lightning.pytorch")


Callback: Any = framework(f"{_first()}.callbacks", "lightning").Callback
CheckpointIO: Any = framework(f"{FABRICS[_first()]}.plugins", "lightning").CheckpointIO


def is_a(thing: object, name: str) -> bool:
    """Whether it is an instance of the class of this name, in either package."""
    return any(cls.__name__ == name and "lightning" in cls.__module__ for cls in type(thing).__mro__)
