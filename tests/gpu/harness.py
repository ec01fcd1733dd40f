"""Declaring checks and running them, with no package that a machine with a GPU may lack."""

import importlib.util
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path

import torch

_declared = defaultdict(list)


class Skip(Exception):
    pass


def check(*variants, needs=(), only_on_gpu=False):
    """The function takes an empty folder and the device, and then one of the `variants` if there are any."""

    def declare(function):
        for variant in variants or [None]:
            name = function.__name__.replace("_", " ") + ("" if variant is None else f": {variant}")
            arguments = () if variant is None else (variant,)
            _declared[function.__module__].append((name, function, arguments, needs, only_on_gpu))
        return function

    return declare


def skip_unless(condition, reason):
    if not condition:
        raise Skip(reason)


def run_checks(module, device, top):
    """Prints a line for each. Returns whether none has failed."""
    is_good = True
    for name, function, arguments, needs, only_on_gpu in _declared[module]:
        try:
            skip_unless(device.type == "cuda" or not only_on_gpu, "needs a GPU")
            for package in needs:
                skip_unless(importlib.util.find_spec(package), f"needs {package}")
            torch.manual_seed(0)
            with tempfile.TemporaryDirectory(dir=top) as folder:
                function(Path(folder), device, *arguments)
            print(f"passed   {name}", flush=True)
        except Skip as reason:
            print(f"skipped  {name} ({reason})", flush=True)
        except Exception:
            is_good = False
            print(f"FAILED   {name}\n{traceback.format_exc()}", flush=True)
    return is_good
