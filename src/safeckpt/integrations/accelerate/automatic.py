"""Every Accelerator gets the plugin, under `install`."""

import gc
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from safeckpt.core import internals
from safeckpt.integrations.accelerate import registries
from safeckpt.integrations.accelerate.plugin import Attached
from safeckpt.integrations.automatic import or_left_alone, run_options
from safeckpt.integrations.needs import callers

_earlier: "weakref.WeakSet[Attached]" = weakref.WeakSet()


def build_accelerator(
    stock: Callable[..., None], settings: Mapping[str, Any], _: str, accelerator: Any, /, *args: Any, **kwargs: Any
) -> None:
    stock(accelerator, *args, **kwargs)
    builder = next((each for each in callers() if each is not accelerator), None)
    if not internals.is_instance(builder, "transformers.trainer", "Trainer"):  # which has the callback
        with or_left_alone(settings):
            registries.check(accelerator)
            if _earlier:  # the plugin keeps a dropped Accelerator, and so its models, until garbage is collected
                gc.collect()
            _earlier.add(Attached(accelerator, run_options(settings), is_automatic=True))
