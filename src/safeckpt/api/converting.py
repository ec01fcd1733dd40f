"""`convert`."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from typing import Literal

import torch

from safeckpt.api.saving import folder_of, store_beside
from safeckpt.conversion import embeddings
from safeckpt.conversion.destination import refuse_overwriting, refuse_shadowing, write_folder
from safeckpt.conversion.differences import check_copy
from safeckpt.conversion.extract import checked_dtype, extract
from safeckpt.conversion.model_files import model_files, with_dtype
from safeckpt.conversion.stock_layout import write_stock
from safeckpt.conversion.stripping import stripped
from safeckpt.conversion.weights import may_have_masters
from safeckpt.core.flatten import every_name
from safeckpt.core.kinds.torch_values import name_of
from safeckpt.format import index
from safeckpt.format.header import checked_metadata
from safeckpt.layouts.opening import open_checkpoint, under
from safeckpt.restore import round_robin
from safeckpt.restore.locating import Subtree
from safeckpt.restore.masters import with_masters
from safeckpt.runtime.log import logger
from safeckpt.runtime.progress import shown
from safeckpt.storage import fs
from safeckpt.storage.locations import PathOrFile, StorageOptions, on_disk, path_of, resolve
from safeckpt.tensorio import in_flight
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.write.flat_file import store_file


def convert(
    src: PathOrFile,
    dst: PathOrFile,
    *,
    entry: str | None = None,
    dtype: torch.dtype | str | None = None,
    strip_prefix: str | Sequence[str] = (),
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    layout: Literal["safeckpt", "stock"] = "safeckpt",
    trust_pickle: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Write any readable checkpoint as a safeckpt file or folder, streaming. The source is never changed.

    What is written to a path is then read again, and compared with the source.

    Args:
        src: As for `load`.
        dst: As for `save`. A folder gets every name in full, and a source folder's configs, tokenizer and processor.
        entry: The dotted path of the part to keep. From a training checkpoint, a folder gets "model" unless
            this is given; "" is everything.
        dtype: A floating-point dtype for the floating-point tensors. Optimizer state keeps its own. Where a
            ZeRO optimizer has fp32 copies of 16-bit weights, float32 gives those.
        strip_prefix: One or more starts of keys to remove, such as "module.".
        max_shard_size: As for `save`.
        metadata: Strings for the header, beside those of the source.
        layout: "stock" turns a checkpoint from the Trainer or Accelerate adapter into a new folder that those
            resume without safeckpt. That means writing pickles.
        trust_pickle: Read a pickle that the restricted loader refuses. This runs any code that the file asks for.
        progress: As for `save`.
        storage_options: As for `save`. For two kinds of store, give each its own: `{"s3": {...}, "gs": {...}}`.
    """
    if layout not in ("safeckpt", "stock"):
        raise ValueError(f"layout is {layout!r}. Pass 'safeckpt' or 'stock'.")
    src, dst = resolve(src, storage_options), resolve(dst, storage_options)
    prefixes = [strip_prefix] if isinstance(strip_prefix, str) else list(strip_prefix)
    if layout == "stock":
        source, target = (
            on_disk(each, "A Trainer or Accelerate reads only those, so copy it first.") for each in (src, dst)
        )
        if prefixes or (entry, dtype, max_shard_size, metadata) != (None,) * 4:
            raise ValueError("layout='stock' takes the paths of two folders, and no other option.")
        in_flight.wait_for(source)
        with shown("Converting", src, progress):
            write_stock(source, target)
        return
    cast = checked_dtype(dtype)
    folder = folder_of(dst, max_shard_size)
    shard_size = None if max_shard_size is None else index.parse_size(max_shard_size)
    is_wide = cast is not None and cast.itemsize > 2
    wanted = None if is_wide and may_have_masters(src) else under(entry)
    with (
        shown("Converting", src, progress),
        open_checkpoint(src, wanted=wanted, trust_pickle=trust_pickle) as checkpoint,
    ):
        round_robin.with_true_order(checkpoint)
        refuse_overwriting(checkpoint, path_of(dst), folder)
        refuse_shadowing(checkpoint, path_of(dst), folder, is_same=not (entry or cast or prefixes))
        is_run = checkpoint.has_entry_files and "model" in checkpoint.structure.by_label(checkpoint.root)
        if entry is None and folder is not None and is_run:
            logger.info("%s gets the entry 'model' of %s.", folder, checkpoint.name)
            entry = "model"
        whole_model = entry == "model" if checkpoint.has_entry_files else not entry
        if folder is not None and whole_model and not prefixes and embeddings.holds_embedding_model(checkpoint.folder):
            convert_modules(checkpoint, folder, checked_metadata(metadata), cast, trust_pickle)
            return
        part = Subtree(checkpoint.structure.subtree(entry or ""), entry or "")
        part = with_masters(checkpoint, part, every_name) if is_wide else part
        node = stripped(checkpoint, part.node, prefixes) if prefixes else part.node
        flat = extract(checkpoint, node, every_name=folder is not None, dtype=cast)
        merged = checked_metadata(checkpoint.metadata) | checked_metadata(metadata)
        if folder is None:
            store_file(flat, dst, merged, durable=True)
            written = path_of(dst)
        else:
            configs = _files_beside(checkpoint.folder, cast) if whole_model and checkpoint.folder else {}
            written = write_folder(checkpoint, flat, folder, merged, configs, shard_size)
        if written is not None and not fs.is_device(written):
            check_copy(checkpoint, node, written, cast)


def convert_modules(
    source: Checkpoint, folder: str, metadata: dict[str, str], cast: torch.dtype | None, trust_pickle: bool
) -> None:
    assert source.folder is not None
    weights, others = embeddings.files_of_model(source)
    for name in weights:
        inner = os.path.dirname(name)
        with open_checkpoint(fs.join(source.folder, name), trust_pickle=trust_pickle) as part:
            flat = extract(part, part.root, every_name=True, dtype=cast, name_prefix=embeddings.name_prefix_in(part))
            configs = _files_beside(fs.join(source.folder, inner), cast)
            written = write_folder(part, flat, fs.join(folder, inner) if inner else folder, metadata, configs, None)
            check_copy(part, part.root, written, cast)
        copied = {posixpath.join(inner, name) for name in configs}
        others = [each for each in others if each not in copied]
    for name in others:
        store_beside(folder, {name: fs.read(fs.join(source.folder, name))})


def _files_beside(folder: str, dtype: torch.dtype | None) -> dict[str, bytes]:
    return with_dtype(model_files([folder]), None if dtype is None else name_of(dtype), folder)
