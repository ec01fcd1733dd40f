"""`save`."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from safeckpt.core.flatten import flatten
from safeckpt.engine.store import store_file
from safeckpt.format.header import checked_metadata
from safeckpt.storage.places import Place, local_path

logger = logging.getLogger("safeckpt")


def save(
    obj: Any,
    f: Place,
    pickle_module: Any = None,
    pickle_protocol: int | None = None,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    metadata: Mapping[str, str] | None = None,
    dedupe: bool | None = None,
    durable: bool = True,
) -> None:
    """Save `obj` as safetensors, in place of `torch.save`. A path is replaced atomically.

    Args:
        obj: Any nesting of tensors, containers and plain values. A module, an optimizer or anything else
            with `state_dict` and `load_state_dict` stands for its state; a module is unwrapped first.
        f: A path or a binary file object.
        metadata: Strings for the header, which any safetensors reader can show.
        dedupe: False also writes tied tensors and views in full under each name, for other readers.
        durable: False skips waiting for the disk. A kill still leaves the old file or the new one,
            but a power cut may not.

    The other arguments are those of `torch.save`. They have no effect, since no pickle is written.

    Raises:
        UnsupportedValueError: Something in `obj` could not be loaded again. Nothing has been written.
    """
    checked = checked_metadata(metadata)
    path = local_path(f)
    store_file(flatten(obj, dedupe=dedupe is not False), f, checked, durable=durable)
    if path is not None and path.endswith((".pt", ".pth", ".bin")):
        _mention_torch_load()


@functools.cache
def _mention_torch_load() -> None:
    logger.warning(
        "safeckpt writes safetensors whatever the file is called: torch.load will not read its .pt, .pth "
        "or .bin files. Use safeckpt.load."
    )
