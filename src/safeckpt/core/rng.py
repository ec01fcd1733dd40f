"""This rank's global random state."""

from typing import Any

import torch

from safeckpt.core import generators
from safeckpt.core.kinds.torch_values import as_bytes, as_tensor
from safeckpt.core.tensors.devices import local_device, local_rank
from safeckpt.runtime.log import logger


def _accelerator() -> tuple[Any, list[torch.device]]:
    """Its module, and the devices whose generators are this process's: a rank's own, or a lone process's all."""
    device = local_device()
    module: Any = getattr(torch, device.type)
    if device.type == "cpu" or not hasattr(module, "get_rng_state"):
        return module, []
    if local_rank() is not None:
        return module, [device]
    return module, [torch.device(device.type, index) for index in range(module.device_count())]


class GlobalRandomState:
    def state_dict(self) -> dict[str, Any]:
        module, devices = _accelerator()
        # Asking would start an accelerator that the run does not use.
        in_use = devices if getattr(module, "is_initialized", lambda: True)() else []
        return {
            "host": generators.states_of(generators.GLOBALS),
            "devices": [(device.type, as_bytes(module.get_rng_state(device))) for device in in_use],
            "visible": module.device_count() if in_use else 0,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        generators.set_states(generators.GLOBALS, state["host"])
        module, devices = _accelerator()
        pairs = zip(devices, state["devices"], strict=False)
        matched = [(device, saved) for device, (kind, saved) in pairs if kind == device.type]
        for device, saved in matched:
            module.set_rng_state(as_tensor(saved), device)
        if len(matched) < len(state["devices"]):
            logger.warning(
                "The checkpoint has the random state of %d %s devices, and this process has %d. Dropout on them "
                "will differ from an unbroken run's.",
                len(state["devices"]),
                state["devices"][0][0],
                len(matched),
            )
