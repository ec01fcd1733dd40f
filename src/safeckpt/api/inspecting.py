"""`inspect`."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from safeckpt.format.dtypes import DTYPES
from safeckpt.format.tree import Node, plain_value, tag_of
from safeckpt.layouts.opening import open_checkpoint, under
from safeckpt.layouts.trainer import TRAINER_STATE, trainer_metrics, trainer_state
from safeckpt.storage import fs
from safeckpt.storage.locations import PathOrFile, StorageOptions, resolve
from safeckpt.tensorio.read.checkpoint import Checkpoint


@dataclass(frozen=True)
class TensorInfo:
    kind: str
    """`tensor`, `view`, or for one that is stored in parts its tag, such as `sparse`."""
    dtype: str | None
    shape: tuple[int, ...] | None
    """With `dtype`, None for a tensor that is stored in parts."""
    nbytes: int
    device: str
    """Where it was saved from."""
    tied_to: str | None
    """The path of the tensor whose memory it shares."""


@dataclass(frozen=True)
class Summary:
    format: str
    """`safeckpt`, `safetensors`, `torch.save`, `DeepSpeed ZeRO`, `torch.distributed.checkpoint`, `DTensor files`, or
    `training folder` for a plain Trainer's or Accelerate's."""
    files: dict[str, int]
    """The size of each file."""
    checksummed: bool
    metadata: dict[str, str]
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    """By dotted path."""
    values: dict[str, Any] = field(default_factory=dict)
    """Everything else, by dotted path: numbers, strings and None as they are, the rest as `<kind>`."""
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    ranks: int | None = None
    """With `step` and `metrics`, as a training checkpoint's manifest or its Trainer's state has them. Other checkpoints
    have the step that is under `step` or `global_step`."""


def inspect(f: PathOrFile, *, entry: str | None = None, storage_options: StorageOptions = None) -> Summary:
    """Describe a checkpoint from its headers, without reading its tensors or building any of its values.

    With `entry`, only that part is described, under paths that start within it.
    """
    with open_checkpoint(resolve(f, storage_options), wanted=under(entry)) as checkpoint:
        files = {str(name): size for part in checkpoint.parts for name, size in part.files.items()}
        checksummed = not any(part.unchecked for part in checkpoint.parts)
        summary = Summary(checkpoint.format, files, checksummed, dict(checkpoint.metadata), **_progress_of(checkpoint))
        structure = checkpoint.structure
        leaves = list(structure.leaves(structure.subtree(entry or "")))
        holders: dict[int, str] = {}
        for path, node in leaves:
            if tag_of(data := structure.data(node)) == "tensor":
                holders.setdefault(data[1], path)
        for path, node in leaves:
            if structure.is_tensor(node):
                summary.tensors[path] = _described(checkpoint, structure.data(node), path, holders)
            else:
                summary.values[path] = plain_value(node)
    steps = (summary.values.get(key) for key in ("global_step", "global_steps", "step"))
    step = next((each for each in steps if type(each) is int and each.bit_length() < 64), None)
    return summary if summary.step is not None else dataclasses.replace(summary, step=step)


def _progress_of(checkpoint: Checkpoint) -> dict[str, Any]:
    folder, facts = checkpoint.folder, dict[str, Any]()
    if folder is not None and fs.is_file(fs.join(folder, TRAINER_STATE)):
        state = trainer_state(folder)
        facts = {"step": state["global_step"], "metrics": trainer_metrics(state)}
    if (manifest := checkpoint.manifest) is not None:
        facts = {"step": manifest.step, "metrics": facts.get("metrics", {}) | manifest.metrics, "ranks": manifest.ranks}
    return facts


def _described(checkpoint: Checkpoint, node: Node, path: str, holders: dict[int, str]) -> TensorInfo:
    entries = [checkpoint.entries[index] for index in sorted(checkpoint.structure.entries_under([node]))]
    device = entries[0].device if entries else "cpu"
    layout = checkpoint.structure.layout(node)
    if layout is None:
        return TensorInfo(str(tag_of(node)), None, None, sum(entry.nbytes for entry in entries), device, None)
    dtype, shape = layout
    holder = holders.get(node[1], entries[0].name)
    nbytes = math.prod(shape) * DTYPES[dtype].itemsize
    return TensorInfo(node[0], dtype, shape, nbytes, device, None if holder == path else holder)
