"""Planning the load of PEFT's adapter files into a model that has such adapters."""

import json
import os
from collections.abc import Collection
from typing import Any

from torch import Tensor

from safeckpt.core.in_place_update import addresses_of
from safeckpt.core.internals import offloading
from safeckpt.core.state_index import memories_of, memory_of
from safeckpt.core.tensors.devices import rank_and_count
from safeckpt.errors import CorruptCheckpointError, some_of
from safeckpt.format.manifest import CHANGED
from safeckpt.format.structure import joined
from safeckpt.format.tree import Node
from safeckpt.layouts.base import View
from safeckpt.layouts.opening import open_checkpoint
from safeckpt.pretrained import adapter_settings, adapters
from safeckpt.restore.fit import misfit
from safeckpt.restore.locating import Subtree
from safeckpt.restore.plan import Plan, blaming_the_target
from safeckpt.restore.postcheck import Handover
from safeckpt.restore.weights import Weights
from safeckpt.storage import fs
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.materialize import build


def changed_beside(plan: Plan, subtree: Subtree) -> tuple[Checkpoint, Node]:
    """The entry of a training checkpoint that goes with the adapter at `subtree`. The node is None if there is none."""
    checkpoint = plan.checkpoint
    if subtree.path != "model" or checkpoint.manifest is None:
        return checkpoint, None
    is_open = checkpoint.structure.by_label(checkpoint.root).get(CHANGED) is not None
    if not is_open and CHANGED in checkpoint.manifest.entries:
        view = View(rank_and_count()[0], own_entries=True)
        checkpoint = plan.files.enter_context(open_checkpoint(checkpoint.name, wanted=CHANGED.__eq__, view=view))
    return checkpoint, checkpoint.structure.by_label(checkpoint.root).get(CHANGED)


def plan_adapters(plan: Plan, weights: Weights, subtree: Subtree, path: str, changed: Collection[str]) -> bool:
    """False if the saved dict is not in the form of an adapter file. The tensors `changed` come from elsewhere."""
    model: Any = weights.model
    checkpoint, names = plan.checkpoint, list(model.peft_config)
    # PEFT keeps `default` at the top of a folder, and each other adapter in a subfolder of its name.
    subfolder = os.path.basename(fs.absolute(checkpoint.folder or fs.parent(checkpoint.name)).rstrip("/"))
    name = subfolder if subfolder in names else "default" if "default" in names else names[0]
    saved = checkpoint.structure.by_label(subtree.node)
    live = {adapters.file_key(model, key) for key in weights.expected}
    expected = _expected(weights, name)
    # Some methods' files have the model's own keys, and only fewer of them.
    is_named = subtree.path in ("", "model") and any(
        os.path.basename(part.name).startswith("adapter_model") for part in checkpoint.parts
    )
    if not (is_named or saved.keys() == expected.keys() or any(key in saved and key not in live for key in expected)):
        return False
    if len(names) > 1 and name not in (subfolder, "default"):
        plan.problems.append(f"The adapter fits any of {some_of(names)}. Put it in a folder named after one.")
    _plan_one(plan, weights, checkpoint, subtree.node, name, path, changed)
    for other in () if name == subfolder else (other for other in names if other != name):
        if checkpoint.folder and fs.is_folder(inner := fs.join(checkpoint.folder, other)):
            with open_checkpoint(inner) as further:
                _plan_one(plan, weights, further, further.root, other, joined(path, other), changed)
        else:
            plan.report.missing.append(joined(path, other))
            plan.hints.append(f"The target has an adapter {other!r}, and the folder has no subfolder for it.")
    return True


def _expected(weights: Weights, name: str) -> dict[str, Any]:
    return adapters.adapter_state(weights.model, weights.expected, name, embeddings=False)


def _plan_one(
    plan: Plan, weights: Weights, checkpoint: Checkpoint, node: Node, name: str, path: str, changed: Collection[str]
) -> None:
    model: Any = weights.model
    certain, possible = adapter_settings.differences(_saved_config(checkpoint), model.peft_config[name].to_dict())
    plan.problems += [f"The adapter {name!r} has {each}." for each in certain]
    for each in possible:
        plan.warn(f"the adapter {name!r} has {each}.")
    if changed and model.peft_config[name].is_prompt_learning:  # its file has only what the encoder puts out
        return
    saved, expected = checkpoint.structure.by_label(node), _expected(weights, name)
    allowed = {adapters.file_key(model, key): value for key, value in weights.expected.items()} | expected
    # The file may have such a tensor pruned or compressed.
    elsewhere = memories_of(weights.live[key] for key in changed if key in weights.live)
    superseded = {key: value for key, value in expected.items() if memory_of(value) in elsewhere}
    plan.report.missing.extend(joined(path, key) for key in expected if key not in saved and key not in superseded)
    plan.report.unexpected.extend(joined(path, key) for key in saved if key not in allowed)
    known = {key: child for key, child in saved.items() if key in allowed and key not in superseded}
    for key, child in known.items():
        if isinstance(allowed[key], Tensor) and (reason := misfit(checkpoint, child, allowed[key])):
            plan.problems.append(f"{joined(path, key)!r} {reason}.")
        elif isinstance(allowed[key], Tensor) and allowed[key].is_meta:
            plan.problems.append(f"{joined(path, key)!r} is on the meta device. Load the base model first.")
    values = build(checkpoint, known)
    written = memories_of(allowed[key] for key in known)
    stored = [each for key, each in weights.live.items() if memory_of(each) in written or name in key.split(".")]

    def capture() -> dict[str, Any]:
        state = weights.capture()
        now = {adapters.file_key(model, key): value for key, value in state.items()}
        now |= adapters.adapter_state(model, state, name, embeddings=False)
        return {key: now.get(key) for key in known}

    def load() -> None:
        for tensor in stored:
            offloading.open_for_writing(tensor)
        with blaming_the_target(checkpoint.name):
            adapters.load_adapter(model, superseded | values, name)

    handover = Handover(None, capture, path, {key: allowed[key] for key in known})
    handover.expect(values)
    plan.preparations.append(load)  # so that what is `changed` lands on top
    plan.checks.append(handover.check)
    plan.claims.append(lambda: addresses_of(weights.live.values()))


def _saved_config(checkpoint: Checkpoint) -> dict[str, Any]:
    path = fs.join(checkpoint.folder or fs.parent(checkpoint.name), "adapter_config.json")
    if not fs.is_file(path):
        return {}
    try:
        return dict(json.loads(fs.read(path)))
    except (ValueError, TypeError) as error:
        raise CorruptCheckpointError(f"this is not a valid config ({error}). Fix or remove it.", path=path) from error
