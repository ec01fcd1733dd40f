"""A transformers model's weights under the keys that `save_pretrained` writes. An empty model tells those."""

import copy
import importlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from safeckpt.conversion.weights import Stored, Weights
from safeckpt.core.computed import tensor_of
from safeckpt.core.internals import libraries
from safeckpt.core.kinds.torch_values import constant, name_of
from safeckpt.core.tensors import transfer
from safeckpt.errors import MismatchError, some_of
from safeckpt.format.deferred import Deferred
from safeckpt.format.structure import parents
from safeckpt.pretrained import conversion
from safeckpt.runtime.log import logger

_LAYER = re.compile(r"(.*?\.\d+\.)?")


def empty_models(config: dict[str, Any]) -> Iterator[Any]:
    """The model that the config names. If it names none, each of its family. None if only its own code could say."""
    transformers: Any = importlib.import_module("transformers")
    if config.get("model_type") not in transformers.CONFIG_MAPPING or {"auto_map", "quantization_config"} & {*config}:
        return
    family: Any = transformers.CONFIG_MAPPING[config["model_type"]]
    # FSDP2 renames the class.
    names = [name.removeprefix("FSDP") for name in config.get("architectures") or ()]
    if not names:
        home = importlib.import_module(family.__module__.replace(".configuration_", ".modeling_"))
        names = [name for name in home.__all__ if not name.endswith("PreTrainedModel")]
    for name in names:
        cls: Any = getattr(transformers, name, None)
        if getattr(cls, "config_class", None) == family:
            with torch.device("meta"), conversion.quiet():
                model = cls(cls.config_class.from_dict(copy.deepcopy(config)))
            yield model


def published(
    weights: Weights, models: list[Any], cast: torch.dtype | None, *, is_own_config: bool
) -> tuple[Any, dict[str, Deferred], set[str]]:
    """The one of `models` that the weights are, its tensors, and those of them that `cast` is to spare."""
    saved = weights.tensors
    # A file that transformers wrote has the keys of the Hub. Anything else most likely has the live model's.
    forms = (False, True) if weights.checkpoint.format in ("safetensors", "training folder") else (True, False)
    readings = [
        _Reading(keys, saved, prefix, is_live=is_live, is_own_config=is_own_config)
        for keys in map(_Keys, models)
        for prefix in keys.prefixes_in(saved)
        for is_live in forms
    ]
    best = min(readings, key=lambda each: each.rank)
    name = weights.checkpoint.name
    if best.problems:
        first = f"its weights are not those of the {type(best.model).__name__} that config.json describes."
        last = "Pass config= with the right one. Or use convert, which keeps the keys as they are."
        raise MismatchError("\n  ".join([first, *best.problems, last]), path=name)
    alike = [each for each in readings if each.rank == best.rank]
    if len(prefixes := {each.prefix: None for each in alike}) > 1:
        path = ".".join(filter(None, (weights.subtree.path, best.prefix[:-1])))
        raise MismatchError(f"{some_of(prefixes)} all hold the model. Choose one, as in entry={path!r}.", path=name)
    if len(classes := {type(each.model).__name__: None for each in alike}) > 1:
        raise MismatchError(
            f'its weights fit {some_of(classes)}. Name one in "architectures" of config.json.', path=name
        )
    if best.left_out:
        logger.warning("%s: left out, as no part of %s: %s.", name, type(best.model).__name__, some_of(best.left_out))
    return best.model, best.tensors(name), set() if cast is None else best.keys.kept_wide(name_of(cast))


class _Keys:
    """How a model's own keys become those of its files."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.unsaved, state = libraries.unsaved_keys(model), model.state_dict()
        self.live = {name: each for name, each in state.items() if torch.is_tensor(each) and name not in self.unsaved}
        # Older files hold buffers that the model now computes, as GPT-2's hold its masks.
        computed = {name for name, _ in model.named_buffers() if name not in state}
        self.unsaved |= computed | {name.removeprefix(f"{model.base_model_prefix}.") for name in computed}
        self.files = libraries.in_original_format(model, self.live)
        by_identity = {id(tensor): name for name, tensor in self.files.items()}
        self.renamed = {name: by_identity[id(each)] for name, each in self.live.items() if id(each) in by_identity}
        """The others are split, joined or permuted."""
        firsts: dict[int, str] = {}
        named = model.named_parameters(remove_duplicate=False)
        # transformers 4 does not say which name of a tie it keeps.
        ties = {name: first for name, each in named if (first := firsts.setdefault(id(each), name)) != name}
        self.ties = {
            name: kept for name, kept in (conversion.declared_ties(model) or ties).items() if name in self.live
        }

    def kept_wide(self, dtype: str) -> set[str]:
        """Such as a router's weights. Under the keys of the files."""
        patterns = libraries.kept_in_float32(self.model, dtype)
        return {new for name, new in self.renamed.items() if any(re.search(each, name) for each in patterns)}

    def prefixes_in(self, saved: Mapping[str, Any]) -> list[str]:
        """As DDP, Lightning and TRL's value head put before the keys."""
        own = {*self.live, *self.files}
        found = (f"{parent}." for key in saved for parent in parents(key) if key[len(parent) + 1 :] in own)
        return ["", *dict.fromkeys(found)]


class _Reading:
    """The saved keys under one prefix, taken for the live model's or for those of its files."""

    def __init__(
        self, keys: _Keys, saved: Mapping[str, Stored], prefix: str, *, is_live: bool, is_own_config: bool
    ) -> None:
        self.keys, self._is_live, self.model, self.prefix = keys, is_live, keys.model, prefix
        expected, model = keys.live if is_live else keys.files, keys.model
        within = {name.removeprefix(prefix): each for name, each in saved.items() if name.startswith(prefix)}
        self._held = {conversion.live_key(model, name, expected): each for name, each in within.items()}
        self._ties = (
            keys.ties if is_live else {keys.renamed.get(a, a): keys.renamed.get(b, b) for a, b in keys.ties.items()}
        )
        for name, kept in self._ties.items():
            if kept not in self._held and name in self._held:
                self._held[kept] = self._held[name]
        lacking = (name for name in expected if name not in self._held and name not in self._ties)
        missing = [name for name in lacking if not conversion.may_lack(model, name)]
        extra = [name for name in self._held if name not in expected]
        extra = sorted(set(extra) - keys.unsaved - conversion.obsolete_keys(model, extra))
        # With another's config, a head that has no place is more likely the one that was trained.
        heads = conversion.other_heads(model, extra, list(within)) if is_own_config else []
        self.left_out = [*heads, *(name for name in saved if not name.startswith(prefix))]
        extra = [name for name in extra if name not in heads]
        odd = [name for name, each in self._held.items() if name in expected and each.shape != expected[name].shape]
        self.problems = [f"Missing: {some_of(missing)}."] * bool(missing) + [f"Unexpected: {some_of(extra)}."] * bool(
            extra
        )
        self.problems += [
            f"{name!r} has the shape {list(self._held[name].shape)}, and the config gives {list(expected[name].shape)}."
            for name in odd[:3]
        ]
        respelt = len(within.keys() - self._held.keys())
        self.rank = len(missing) + len(extra) + len(odd), len(self.left_out), respelt
        """Lower is better."""

    def tensors(self, source: str) -> dict[str, Deferred]:
        keys, held = self.keys, self._held
        for name, kept in self._ties.items():
            if name in held and not held[name].equals(held[kept]):
                advice = 'If they were trained apart, set "tie_word_embeddings" to false there.'
                raise MismatchError(
                    f"{name!r} and {kept!r} differ, and config.json ties them.", path=source, advice=advice
                )
        own = keys.live if self._is_live else keys.files
        needed = {name: held[name] for name in own if name in held and name not in self._ties}
        if not self._is_live:
            return dict(needed)
        tensors: dict[str, Deferred] = {
            keys.renamed[name]: each for name, each in needed.items() if name in keys.renamed
        }
        layers: dict[str, dict[str, Stored]] = defaultdict(dict)
        for name in (name for name in needed if name not in keys.renamed):
            layers[_LAYER.match(name)[0]][name] = needed[name]  # type: ignore[index]

        @lru_cache(1)
        def converted(layer: str) -> dict[str, Tensor]:
            values = {name: tensor_of(each) for name, each in layers[layer].items()}
            return libraries.in_original_format(keys.model, values)

        for layer, parts in layers.items():
            empty = {name: keys.live[name].to(constant(each.dtype)) for name, each in parts.items()}
            for name, each in libraries.in_original_format(keys.model, empty).items():
                tensors[name] = _Converted(tuple(each.shape), name_of(each.dtype), partial(converted, layer), name)
        return tensors


@dataclass(eq=False)
class _Converted(Deferred):
    """One of the tensors that a layer's fused weights become."""

    shape: tuple[int, ...]
    dtype: str
    layer: Callable[[], dict[str, Tensor]]
    name: str
    device: str = "cpu"

    def __call__(self, start: int, out: memoryview) -> None:
        transfer.gather(self.layer()[self.name], start, out)
