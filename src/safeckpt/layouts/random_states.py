"""The global random state, between safeckpt's form and those of a plain Trainer and Accelerate."""

from collections.abc import Container, Mapping
from typing import Any

import torch

from safeckpt.core.kinds.torch_values import as_bytes, as_tensor

_TRAINER = ("python", "numpy", "cpu")
_ACCELERATE = ("random_state", "numpy_random_seed", "torch_manual_seed")


def entry_of(names: Container[str], rank: int, ranks: int) -> str | None:
    """Which entry of a framework's own checkpoint has this rank's state."""
    candidates = (f"random_states_{rank}", f"rng_state_{rank}" if ranks > 1 else "rng_state")
    return next((name for name in candidates if name in names), None)


def from_stock(saved: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    python, numpy, host = (saved[key] for key in (_TRAINER if "python" in saved else _ACCELERATE))
    states = saved.get(device.type if "python" in saved else f"torch_{device.type}_manual_seed")
    if isinstance(states, (list, tuple)):  # one for each device that the saving process saw
        states = states[(device.index or 0) % len(states)] if states else None
    devices = [] if states is None or device.type == "cpu" else [(device.type, as_bytes(states))]
    return {"host": [python, numpy, as_bytes(host)], "devices": devices}


def to_stock(state: Mapping[str, Any], *, for_trainer: bool, ranks: int) -> dict[str, Any]:
    python, numpy, host = state["host"]
    legacy = (numpy["bit_generator"], *numpy["state"].values(), numpy["has_gauss"], numpy["gauss"])
    stock = dict(zip(_TRAINER if for_trainer else _ACCELERATE, (python, legacy, as_tensor(host)), strict=True))
    if devices := [as_tensor(content) for _, content in state["devices"]]:
        kind = state["devices"][0][0]
        # They set every visible device, and a rank uses only one.
        every = devices * state["visible"] if len(devices) == 1 else devices
        stock[kind if for_trainer else f"torch_{kind}_manual_seed"] = (
            devices[0] if for_trainer and ranks == 1 else every
        )
    return stock
