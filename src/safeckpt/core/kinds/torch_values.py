"""torch's types that are not tensors."""

from typing import Any

import torch
from torch.torch_version import TorchVersion

from safeckpt.core import internals
from safeckpt.core.kinds.base import Kind, Refusal
from safeckpt.core.tensors.devices import CPU, local_device

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)


def name_of(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def constant(name: str) -> Any:
    value = vars(torch).get(name)
    if not isinstance(value, _CONSTANTS):
        raise Refusal(f"it needs torch.{name}, which torch {torch.__version__} does not have. Upgrade torch")
    return value


def as_bytes(state: torch.Tensor) -> bytes:
    """A generator's state as a plain value, which no load moves to a device."""
    return state.numpy().tobytes()


def as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8).clone()


def _join_generator(kind: str, state: bytes) -> torch.Generator:
    device = CPU if kind == "cpu" else local_device()
    if device.type != kind:
        raise Refusal(f"it is a generator for a {kind} device, and this process has none. Leave it out with keys=")
    generator = torch.Generator(device)
    generator.set_state(as_tensor(state))
    return generator


_ANNEALING_NAMES = {id(function): name for name, function in internals.ANNEALING.items()}
_ANNEALING = Kind("torch.annealing", (), lambda f: (_ANNEALING_NAMES[id(f)],), internals.ANNEALING.__getitem__, (str,))


def kind_of(value: object) -> Kind | None:
    return _ANNEALING if id(value) in _ANNEALING_NAMES else None


KINDS = (
    _ANNEALING,
    Kind("torch.constant", _CONSTANTS, lambda value: (name_of(value),), constant, (str,)),
    Kind("torch.device", (torch.device,), lambda value: (str(value),), torch.device, (str,)),
    Kind("torch.Size", (torch.Size,), lambda value: (tuple(value),), torch.Size, (tuple,)),
    Kind("torch.version", (TorchVersion,), lambda value: ("".join(value),), TorchVersion, (str,)),
    Kind(
        "torch.Generator",
        (torch.Generator,),
        lambda generator: (generator.device.type, as_bytes(generator.get_state())),
        _join_generator,
        (str, bytes),
        keeps_identity=True,
    ),
)
