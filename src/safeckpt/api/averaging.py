"""`average`."""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

import torch

from safeckpt.api.saving import folder_of
from safeckpt.conversion.destination import (
    refuse_overwriting,
    refuse_shadowing,
    refuse_training_checkpoint,
    write_folder,
)
from safeckpt.conversion.embeddings import holds_embedding_model
from safeckpt.conversion.extract import checked_dtype, extract
from safeckpt.conversion.mean import mean_of
from safeckpt.conversion.model_files import model_files, with_dtype
from safeckpt.conversion.weights import Weights, open_weights
from safeckpt.core.flatten import flatten
from safeckpt.core.kinds.torch_values import name_of
from safeckpt.errors import CheckpointError
from safeckpt.format.index import parse_size
from safeckpt.layouts.opening import open_checkpoint
from safeckpt.runtime.log import logger
from safeckpt.runtime.progress import shown
from safeckpt.storage import fs
from safeckpt.storage.locations import PathOrFile, StorageOptions, path_of, resolve
from safeckpt.tensorio.read.in_memory import as_checkpoint
from safeckpt.tensorio.write.flat_file import store_file


def average(
    sources: Iterable[PathOrFile],
    dst: PathOrFile,
    *,
    weights: Iterable[float] | None = None,
    entry: str | None = None,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str | None = None,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Write the mean of several checkpoints' weights, streaming. It is accumulated in float64.

    Ties stay tied. Integer and boolean tensors, and extra state, come from the last checkpoint.

    Args:
        sources: Each as for `load`. They may be of different formats.
        dst: As for `save`. A folder also gets the last source's configs, tokenizer and processor.
        weights: One number for each source. They are divided by their sum.
        entry: The dotted path of the state dict in each source. By default it is the model.
        dtype: As for `convert`. By default the sources' own, which must then agree.
        max_shard_size: As for `save`.
        progress: As for `save`.
        storage_options: As for `convert`.

    Raises:
        MismatchError: The sources differ in keys, shapes, dtypes or ties. Nothing has been written.
    """
    if isinstance(sources, (str, bytes, os.PathLike)):
        raise TypeError(f"sources takes a list of checkpoints, not the one path {sources!r}.")
    places, dst = [resolve(each, storage_options) for each in sources], resolve(dst, storage_options)
    shares, cast, folder = _checked(weights, len(places)), checked_dtype(dtype), folder_of(dst, max_shard_size)
    shard_size = None if max_shard_size is None else parse_size(max_shard_size)
    cast_name = None if cast is None else name_of(cast)
    with shown("Averaging", dst, progress), ExitStack() as files:
        opened = [files.enter_context(open_weights(each, entry, cast)) for each in places]
        for each in opened:
            refuse_overwriting(each.checkpoint, path_of(dst), folder)
            refuse_shadowing(each.checkpoint, path_of(dst), folder, is_same=False)
        refuse_training_checkpoint(folder)
        state, last = mean_of(opened, shares, cast_name), opened[-1]
        _mind_the_kind(last, folder)
        mean = as_checkpoint(last.checkpoint.name, "safeckpt", flatten(state, unpickled={}))
        flat = extract(mean, mean.root, every_name=folder is not None, dtype=cast)
        if folder is None:
            store_file(flat, dst, {}, durable=True)
            written = path_of(dst)
        else:
            beside = last.checkpoint.folder if last.subtree.path in ("", "model") else None
            configs = with_dtype(model_files([beside]), cast_name, beside) if beside else {}
            written = write_folder(last.checkpoint, flat, folder, {}, configs, shard_size)
    if written is not None and not fs.is_device(written):
        with open_checkpoint(written) as result:
            result.check()


def _checked(weights: Iterable[float] | None, count: int) -> Sequence[float]:
    if not count:
        raise ValueError("sources is empty. Pass the checkpoints to average.")
    shares = [1.0] * count if weights is None else [float(each) for each in weights]
    if len(shares) != count or not all(0 <= each < math.inf for each in shares) or not any(shares):
        raise ValueError(f"weights is {shares}. Pass {count} numbers, none below zero and not all zero.")
    return shares


def _mind_the_kind(weights: Weights, folder: str | None) -> None:
    name = weights.checkpoint.name
    if any("lora_A" in key.split(".") for key in weights.tensors):
        logger.warning(
            "%s is a LoRA adapter. Its two factors are averaged each by itself, which is not the mean of the merged "
            "models. For that, export each with merge_adapter first.",
            name,
        )
    if folder is not None and holds_embedding_model(weights.checkpoint.folder):
        raise CheckpointError(
            "a sentence-transformers folder has weights in several files.",
            path=name,
            advice="Average into one file, load that into the model with load_into, and save the model.",
        )
