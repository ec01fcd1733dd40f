"""Reading a Hub file as `from_pretrained` does, for a transformers model that is already built."""

import contextlib
import copy
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from safeckpt.core import internals
from safeckpt.core.internals import libraries

_OLD_NAMES = {"gamma": "weight", "beta": "bias"}


def is_pretrained(model: nn.Module) -> bool:
    return internals.is_instance(model, *internals.PRETRAINED_MODEL)


def live_key(model: Any, key: str, expected: Collection[str]) -> str:
    """`key`, with or without the base model's prefix and with today's names for a norm's weights."""
    stem, _, last = key.rpartition(".")
    prefix = model.base_model_prefix + "."
    for spelling in (key, f"{stem}.{_OLD_NAMES.get(last, last)}"):
        for candidate in (spelling, prefix + spelling, spelling.removeprefix(prefix)):
            if candidate in expected:
                return str(candidate)
    return key


def declared_ties(model: Any) -> dict[str, str]:
    """The names that `from_pretrained` ties, each with its source. transformers 4 does not say."""
    if not hasattr(model, "get_expanded_tied_weights_keys"):
        return {}
    return dict(model.get_expanded_tied_weights_keys(all_submodels=True))


def ties_as_built(model: Any) -> dict[str, str]:
    """As `declared_ties`, for a model of which layers have been taken out since."""
    return dict(getattr(model, "all_tied_weights_keys", {})) if is_pretrained(model) else {}


def may_lack(model: Any, key: str) -> bool:
    return any(re.search(pattern, key) for pattern in libraries.ignorable_keys(model)[0])


def obsolete_keys(model: Any, unexpected: Collection[str]) -> set[str]:
    """The keys that the model declares it has no use for, and buffers that it now computes."""
    computed = {name.rpartition(".")[2] for name, _ in model.named_buffers()} & {"position_ids", "inv_freq"}
    patterns = libraries.ignorable_keys(model)[1]
    return {
        key
        for key in unexpected
        if key.rpartition(".")[2] in computed or any(re.search(pattern, key) for pattern in patterns)
    }


def other_heads(model: Any, unexpected: Collection[str], saved: Collection[str]) -> list[str]:
    """The keys of parts that serve another task than the model's."""
    prefix = model.base_model_prefix + "."
    has_base = any(key.startswith(prefix) for key in saved)

    def is_spare(key: str) -> bool:
        if has_base and not key.startswith(prefix):
            head = _child(model, key)
            return head is _ABSENT or head is None or _is_other_part_of_head(model, key)
        return _child(model.base_model, key.removeprefix(prefix)) is None  # as BERT's pooler, when left out

    return list(filter(is_spare, unexpected))


_ABSENT = object()


def _child(module: nn.Module, key: str) -> object:
    return getattr(module, key.partition(".")[0], _ABSENT)


def _is_other_part_of_head(model: nn.Module, key: str) -> bool:
    """As `cls.seq_relationship` is, beside the `cls.predictions` of a masked language model."""
    head, _, rest = key.partition(".")
    return "." in rest and not rest[0].isdigit() and _child(getattr(model, head), rest) is _ABSENT


def converted(model: Any, saved: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """`saved` under the model's own keys, and the buffers that no file holds.

    transformers renames and fuses keys only while it builds a model, so this builds a second one.
    """
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), quiet():
        shadow, report = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=dict(saved),
            dtype=model.dtype,
            output_loading_info=True,
        )
    state = shadow.state_dict()
    missing = set(report["missing_keys"])
    loaded = {key: value for key, value in state.items() if key not in missing and not may_lack(model, key)}
    loaded |= {key: value for key, value in saved.items() if key in state and key not in loaded}
    # transformers reports these under their new names, and only the names matter to the error.
    loaded |= {key: saved.get(key) for key in report["unexpected_keys"]}
    return loaded, {name: buffer for name, buffer in shadow.named_buffers(remove_duplicate=False) if name not in loaded}


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The second model's report would speak of weights that were newly initialized, and then thrown away."""
    from transformers.utils import logging

    hf_logging: Any = logging
    verbosity, bars = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        hf_logging.set_verbosity(verbosity)
        if bars:
            hf_logging.enable_progress_bar()
