"""sentence-transformers' folders: a list of modules, each with a subfolder, and the first one's weights at the top."""

import contextlib
import os
from typing import Any, NamedTuple

from torch import nn

from safeckpt.core import internals
from safeckpt.pretrained.adapters import has_adapters

_PACKAGE = "sentence_transformers."


class Part(NamedTuple):
    """A module whose weights are a file of their own."""

    subfolder: str
    prefix: str
    """Of its keys in the whole model's state."""
    module: nn.Module


def is_embedding_model(model: nn.Module) -> bool:
    is_its = any(cls.__module__.startswith(_PACKAGE) for cls in type(model).__mro__)
    return is_its and isinstance(model, nn.Sequential) and hasattr(model, "model_card_data")


def write_all_but_weights(model: Any, folder: str, *, with_card: bool) -> list[Part]:
    """The model's own `save` lays the folder out. Where it would write weights in a usual way, that is only noted."""
    parts: list[Part] = []

    def note(held: contextlib.ExitStack, name: str, module: nn.Module, method: str) -> None:
        def instead(path: str, *_: Any, **__: Any) -> None:
            subfolder = os.path.relpath(path, folder).replace(os.sep, "/")
            parts.append(Part("" if subfolder == "." else subfolder, f"{name}.", module))

        vars(module)[method] = instead
        held.callback(vars(module).pop, method)

    with contextlib.ExitStack() as held:
        for name, module in model.named_modules():
            if internals.is_instance(module, *internals.PRETRAINED_MODEL):
                if not has_adapters(module) and not vars(module).get("hf_quantizer"):
                    note(held, name, module, "save_pretrained")
            elif hasattr(type(module), "save_torch_weights"):
                note(held, name, module, "save_torch_weights")
        model.save(folder, create_model_card=with_card)
    return parts
