"""Which device a loaded tensor belongs on."""

import os
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from safeckpt.errors import CheckpointError
from safeckpt.runtime.log import logger

Device: TypeAlias = torch.device | str | int
MapLocation: TypeAlias = Device | Mapping[Any, Any] | Callable[[Any, str], Any] | None

CPU = torch.device("cpu")

# Each launcher's variables: the rank within the host, and the number of tasks. MPI's come first because
# under mpirun inside a Slurm job, Slurm's describe MPI's daemon.
_TASK_VARIABLES = (
    ("OMPI_COMM_WORLD_LOCAL_RANK", ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")),
    ("MV2_COMM_WORLD_LOCAL_RANK", ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")),
    ("MPI_LOCALRANKID", ("PMI_SIZE", "MPI_LOCALNRANKS")),
    ("SLURM_LOCALID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")),
)


def _number(variable: str) -> int | None:
    """None where the variable is unset, or negative, which launchers use for "not distributed"."""
    text = os.environ.get(variable, "").strip()
    try:
        number = int(text or -1)
    except ValueError:
        raise ValueError(f"The environment variable {variable} is {text!r}. Set it to a whole number.") from None
    return number if number >= 0 else None


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_count() -> tuple[int, int]:
    """This process's rank, and the number of ranks. A lone process is a group of one."""
    return (dist.get_rank(), dist.get_world_size()) if has_process_group() else (0, 1)


def local_rank() -> int | None:
    """This process's rank for choosing a device. None for a lone process."""
    group_rank, ranks = rank_and_count()
    rank = _number("LOCAL_RANK")
    if rank is not None:
        return None if (rank, ranks, _number("WORLD_SIZE")) == (0, 1, 1) else rank
    for rank_variable, count_variables in _TASK_VARIABLES:
        rank = None if rank_variable == "SLURM_LOCALID" and _in_batch_script() else _number(rank_variable)
        tasks = next(filter(None, map(_number, count_variables)), 1)
        # With more ranks than tasks, each task has spawned several, and they all inherit its variables.
        if rank is not None and (tasks > 1 or rank > 0) and ranks <= tasks:
            return rank
    return group_rank if ranks > 1 else None


def _in_batch_script() -> bool:
    """Whether Slurm's variables are those of sbatch's script, which is told it is task 0 of the whole job."""
    if _number("SLURM_LOCALID") != 0:
        return False
    if _number("SLURM_PROCID") == 0 and rank_and_count()[0]:
        return True
    return "SLURM_JOB_ID" in os.environ and not {"SLURM_STEP_ID", "SLURM_STEPID"} & set(os.environ)


def _accelerator() -> str | None:
    if torch.cuda.is_available():
        return "cuda"
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return None if device is None else device.type


def _count(kind: str) -> int:
    module: Any = getattr(torch, kind, None)
    if not hasattr(module, "device_count"):
        return 1  # a backend that torch knows little about gets the benefit of the doubt
    return int(module.device_count()) if module.is_available() else 0


def _current_index(kind: str) -> int:
    module: Any = getattr(torch, kind, None)
    return int(module.current_device()) if hasattr(module, "current_device") else 0


def _assigned_index(kind: str) -> int | None:
    """The device that the user or the launcher has given this process, if either has."""
    if current := _current_index(kind):
        return current
    rank = local_rank()
    # A launcher may show each rank only its own device, and a process group's ranks span hosts.
    return None if rank is None else rank % _count(kind)


def local_device() -> torch.device:
    """This process's own device. It needs no process group.

    In order: a current device that was set to other than 0; `LOCAL_RANK`; MPI's or Slurm's local rank,
    where there are several tasks; the rank in the process group; device 0; the CPU if there is no
    accelerator.
    """
    kind = _accelerator()
    return CPU if kind is None else torch.device(kind, _assigned_index(kind) or 0)


def _default_device(saved: str) -> torch.device:
    saved_kind, _, saved_index = saved.partition(":")
    kind = None if saved_kind == "cpu" else _accelerator()
    if kind is None:
        return CPU
    index = _assigned_index(kind)
    if index is None and saved_kind == kind and int(saved_index or 0) < _count(kind):
        index = int(saved_index or 0)  # a lone process keeps a model spread over several devices
    return torch.device(kind, index or 0)


def _requested_device(request: Any) -> torch.device:
    if isinstance(request, bytes):
        request = request.decode()
    if isinstance(request, str) and request == "local":
        return local_device()
    try:
        device = torch.device(_accelerator() or "cuda", request) if type(request) is int else torch.device(request)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"map_location: {request!r} is not a device. Pass one such as 'cpu' or 'cuda:1', or 'local'."
        ) from error
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if (device.index or 0) >= _count(device.type):
        raise CheckpointError(
            f"map_location asks for {device}, and this process sees {_count(device.type)} {device.type} "
            "devices. Leave map_location out to use this rank's own device, or pass 'cpu'."
        )
    return device if device.index is not None else torch.device(device.type, _current_index(device.type))


@cache
def can_hold(device: torch.device, dtype: torch.dtype) -> bool:
    """MPS, for one, has no float64."""
    try:
        torch.empty(1, dtype=dtype, device="meta" if device.type in ("cpu", "cuda") else device)
    except TypeError:
        return False
    return True


@cache
def _mention_unheld(device: torch.device, dtype: torch.dtype) -> None:
    logger.warning("%s cannot hold %s, so such tensors are loaded onto the CPU.", device, dtype)


class Placement:
    """One load's answer to `map_location`, in any form that `torch.load` takes."""

    def __init__(self, map_location: MapLocation) -> None:
        self._map_location = map_location
        self._decided: dict[str, torch.device] = {}
        self.function = map_location if callable(map_location) else None
        """Set where the user's function decides, which it does once a tensor's storage is on the CPU."""

    @cached_property
    def _requests(self) -> dict[str, Any]:
        mapping = self._map_location if isinstance(self._map_location, Mapping) else {}
        return {str(saved): request for saved, request in mapping.items()}

    def device(self, saved: str, dtype: torch.dtype | None = None) -> torch.device:
        """Where a tensor that was saved from `saved` goes, unless `function` says otherwise."""
        if saved not in self._decided:
            by_device = self.function is not None or isinstance(self._map_location, Mapping)
            request = self._requests.get(saved) if by_device else self._map_location
            self._decided[saved] = _default_device(saved) if request is None else _requested_device(request)
        if dtype is not None and not can_hold(self._decided[saved], dtype):
            _mention_unheld(self._decided[saved], dtype)
            return CPU
        return self._decided[saved]
