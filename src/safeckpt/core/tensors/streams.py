"""What makes copies between host and accelerator fast: pinned memory, and a stream beside the user's."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch

from safeckpt.core.internals import devices as internals
from safeckpt.runtime.forks import in_forked_child
from safeckpt.runtime.log import logger

Mark: TypeAlias = Callable[[], Callable[[], None]]
"""Gives a function that waits for the copies which have been queued so far."""

_pinned_for: set[torch.device] = set()
in_forked_child(_pinned_for.clear)  # a forked child must not call the device


def with_streams(devices: Iterable[torch.device]) -> list[torch.device]:
    """Those of `devices` whose copies can be queued. The CPU and MPS have their memory in the host's."""
    apart = (device for device in dict.fromkeys(devices) if device.type not in ("cpu", "meta", "mps"))
    return [device for device in apart if hasattr(getattr(torch, device.type, None), "Stream")]


def _backend(device: torch.device) -> Any:
    return getattr(torch, device.type)


def _made_current(device: torch.device) -> Any:
    """Most calls make a context on the current device, which on most ranks would still be device 0."""
    return _backend(device).device(device)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """Always the same one, since torch caches device memory for each stream apart."""
    return _backend(device).Stream(device)


@contextlib.contextmanager
def side_streams(devices: list[torch.device]) -> Iterator[Mark]:
    """In the block, copies run after all that the caller has queued so far. They are complete when it ends."""
    streams: list[Any] = []

    def mark() -> Callable[[], None]:
        events = [stream.record_event() for stream in streams]

        def wait() -> None:
            for event in events:
                event.synchronize()

        return wait

    with contextlib.ExitStack() as held:
        for device in devices:
            held.enter_context(_made_current(device))
            # The host waits, and not only the side stream: what is queued may be a copy to or from a host tensor.
            _backend(device).current_stream(device).synchronize()
            streams.append(side := _side_stream(device))
            held.enter_context(_backend(device).stream(side))
            held.callback(side.synchronize)  # also after a failure, or a late copy would land in reused memory
        yield mark


def pinned(size: int, device: torch.device) -> memoryview:
    """torch rounds `size` up to a power of two, and keeps the memory for the next caller until `unpin_unused`."""
    try:
        with _made_current(device):
            memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        _pinned_for.add(device)
    except RuntimeError as error:
        logger.info("Copies to and from %s will be slower, because memory cannot be pinned: %s", device, error)
        memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    return memory.numpy().data


def unpin_unused() -> None:
    """Give the system back the pinned memory that nothing refers to any more."""
    for device in list(_pinned_for):
        try:
            with _made_current(device):
                _side_stream(device).synchronize()  # torch holds freed memory until an event on that stream has passed
                internals.empty_host_cache()
        except RuntimeError as error:  # from earlier work on the device. No checkpoint depends on this
            logger.warning("Pinned memory for %s could not be given back: %s", device, error)
