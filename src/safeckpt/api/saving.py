"""`save` and `save_async`."""

import errno
import functools
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any

from safeckpt.api.writing import Prepared, job_for, write_now
from safeckpt.commit.weights_folder import is_in_checkpoint, store_folder
from safeckpt.core.flat import Flat
from safeckpt.core.flatten import every_name, flatten
from safeckpt.core.state_index import StateIndex
from safeckpt.distributed.rank_groups import DEFAULT_TIMEOUT
from safeckpt.distributed.ranks import Ranks
from safeckpt.distributed.snapshots import snapshot_of
from safeckpt.format.header import checked_metadata
from safeckpt.format.index import parse_size, split_into_shards
from safeckpt.pretrained.export import Export, exports_of
from safeckpt.runtime.log import logger
from safeckpt.runtime.progress import shown
from safeckpt.storage import fs
from safeckpt.storage.common.streams import stream_name
from safeckpt.storage.locations import PathOrFile, StorageOptions, path_of, resolve
from safeckpt.tensorio.write import background
from safeckpt.tensorio.write.flat_file import store_file

_SNAPSHOT = "the snapshot for save_async()"
_previous: background.Saving | None = None


def save(
    obj: Any,
    f: PathOrFile,
    pickle_module: Any = None,
    pickle_protocol: int | None = None,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    dedupe: bool | None = None,
    durable: bool = True,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> None:
    """Save `obj` as safetensors, in place of `torch.save`. A path is replaced atomically.

    Args:
        obj: Any nesting of tensors, containers and plain values. A module, an optimizer or anything else
            with `state_dict` and `load_state_dict` stands for its state; a module is unwrapped first. A
            `PipelineStage`, or a list of this rank's, stands for the whole model.
        f: A path, a URL or a binary file object. A path is a folder in the Hugging Face layout if it is one
            already, ends in a slash, or `max_shard_size` is given. A live model of transformers, PEFT,
            diffusers, sentence-transformers or PyTorchModelHubMixin then gets its library's layout and config.
        metadata: Strings for the header, which any safetensors reader can show.
        max_shard_size: Bytes, or a size such as "5GB" or "500MiB".
        dedupe: Whether ties and views are stored once. By default a file does so, and a folder writes
            every name that `from_pretrained` would look for. They are tied again on load either way.
        durable: False skips waiting for the disk. A kill still leaves the old file or the new one,
            but a power cut may not.
        progress: Whether to show a bar. By default a long save shows one in a terminal, on rank 0.
        storage_options: For the fsspec file system of a URL, such as its credentials.
        timeout: How long a rank waits for the others, in seconds or as a `timedelta`. Every rank must call
            `save` if `obj` is sharded. Rank 0 then writes the whole tensors, a window at a time.

    The other arguments are those of `torch.save`. They have no effect, since no pickle is written.

    Raises:
        UnsupportedValueError: Something in `obj` could not be loaded again. Nothing has been written.
    """
    f = resolve(f, storage_options)
    write_now(obj, f, timeout, progress, partial(_prepared, obj, f, metadata, max_shard_size, dedupe, durable))


def save_async(
    obj: Any,
    f: PathOrFile,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    dedupe: bool | None = None,
    durable: bool = True,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> Future[None]:
    """As `save`, but return as soon as `obj` is copied to host memory, and write in the background.

    The checkpoint holds the values at the time of the call. A save that is still in flight is waited for
    first, and the interpreter waits for the last. Where the copy would not fit in memory, the save is done
    before this returns, with a warning; only then does `progress` apply.

    A failure is raised by the future's `result()`. If nobody asks, the next `save_async` raises it and
    saves nothing; if there is none, the process ends with status 1.
    """
    global _previous
    path = path_of(f := resolve(f, storage_options))
    name = stream_name(f) if path is None else path
    with background.turn() as snapshots:
        if _previous is not None and _previous.has_failed():
            _previous.result()
        # The working directory may change meanwhile.
        place = f if path is None or not fs.is_local(path) else os.path.join(os.getcwd(), path)
        prepare = partial(_prepared, obj, place, metadata, max_shard_size, dedupe, durable)
        with job_for(obj, f, timeout, prepare) as job:
            copies = snapshot_of(job.flats, snapshots, name, job.ranks, _SNAPSHOT)
            if copies is not None:
                _previous = background.start(name, partial(_write_and_close, job.write, copies, job.held.pop_all()))
                return _previous
            with shown("Saving", f, progress):
                job.write(job.flats)
        return background.finished(name)


def _write_and_close(write: Callable[[list[Flat]], None], flats: list[Flat], held: ExitStack) -> None:
    with held:
        write(flats)


def _prepared(
    obj: Any,
    f: PathOrFile,
    metadata: Mapping[str, str] | None,
    max_shard_size: int | str | None,
    dedupe: bool | None,
    durable: bool,
    state_index: StateIndex,
    ranks: Ranks,
) -> Prepared:
    # Only rank 0's disk counts.
    folder = ranks.run_on_all("save()", lambda: None if ranks.rank else folder_of(f, max_shard_size))[0]
    folder = folder and (path_of(f) or folder)  # a URL has come back as mere text
    checked = checked_metadata(metadata)
    if folder is None:
        flat = flatten(obj, in_full=every_name if dedupe is False else None, state_index=state_index)
        if (path_of(f) or "").endswith((".pt", ".pth", ".bin")):
            _mention_torch_load()
        return [flat], lambda flats: store_file(flats[0], f, checked, durable=durable)
    shard_size = None if max_shard_size is None else parse_size(max_shard_size)
    exports = exports_of(obj)
    in_full = [None if dedupe else export.in_full if dedupe is None else every_name for export in exports]
    flats = [e.flattened(in_full=each, state_index=state_index) for e, each in zip(exports, in_full, strict=True)]
    return flats, partial(_write_folder, exports, folder, checked, shard_size, durable)


def save_exports(
    source: Any,
    make_exports: Callable[[], list[Export]],
    folder: str,
    max_shard_size: int | str,
    *,
    durable: bool = True,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> None:
    """`save` to a folder, for a caller that chooses what to export from `source`."""

    def prepare(state_index: StateIndex, _: Ranks) -> Prepared:
        exports = make_exports()
        flats = [export.flattened(state_index=state_index) for export in exports]
        return flats, partial(_write_folder, exports, folder, {}, parse_size(max_shard_size), durable)

    write_now(source, folder, timeout, None, prepare)


def folder_of(f: PathOrFile, max_shard_size: object) -> str | None:
    """The folder that `f` stands for. None if it stands for one file."""
    path = path_of(f)
    if path is None and max_shard_size is not None:
        raise TypeError("max_shard_size needs the path of a folder, not a file object.")
    if path is None or not (max_shard_size is not None or path.endswith(("/", os.sep)) or fs.is_folder(path)):
        return None
    if fs.exists(bare := fs.absolute(path)) and not fs.is_folder(bare):
        raise NotADirectoryError(
            errno.ENOTDIR, "A folder is to be saved, and this is a file. Choose another path", path
        )
    return path


def _write_folder(
    exports: list[Export],
    folder: str,
    metadata: dict[str, str],
    shard_size: int | None,
    durable: bool,
    flats: list[Flat],
) -> None:
    for export, flat in zip(exports, flats, strict=True):
        if not metadata and is_in_checkpoint(flat, folder, "/".join(filter(None, (export.subfolder, export.name)))):
            continue
        limit = shard_size
        if export.single_file_for and len(split_into_shards(flat.entries, limit)) > 1:
            logger.warning("%s cannot read shards, so %s gets one file.", export.single_file_for, folder)
            limit = None
        inner = fs.join(folder, export.subfolder) if export.subfolder else folder
        store_folder(flat, inner, metadata, name=export.name, configs=export.configs, shard_size=limit, durable=durable)
        store_beside(folder, export.beside, durable=durable)


def store_beside(folder: str, files: Mapping[str, bytes], *, durable: bool = True) -> None:
    for name, content in files.items():
        fs.make_folder(fs.parent(path := fs.join(folder, name)), durable=durable)
        with fs.atomic_file(path, len(content), durable=durable, follow_link=False) as sink:
            sink.write(memoryview(content), 0)


@functools.cache
def _mention_torch_load() -> None:
    logger.warning(
        "safeckpt writes safetensors whatever the file is called: torch.load will not read its .pt, .pth "
        "or .bin files. Use safeckpt.load."
    )
