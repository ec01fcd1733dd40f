"""Writing a flattened state to a file."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from safeckpt.core.flat import Flat
from safeckpt.core.tensors import transfer
from safeckpt.format.header import Draft
from safeckpt.storage.common.interface import Sink
from safeckpt.storage.locations import PathOrFile, open_sink, retrying_paths
from safeckpt.tensorio.blocks import Buffers
from safeckpt.tensorio.ring import ring_for
from safeckpt.tensorio.write.image import image_of
from safeckpt.tensorio.write.writer import Live, Observer, write_file


def draft_of(flat: Flat, metadata: Mapping[str, str], marks: Mapping[str, str] | None = None) -> Draft:
    # In a shard, one more entry would change the numbers of those in the next.
    tree = flat.tree.dumps() if marks and "shard" in marks else flat.stored_tree()
    return Draft(flat.entries, metadata, {"tree": tree, **(marks or {})})


def store_file(flat: Flat, f: PathOrFile, metadata: Mapping[str, str], *, durable: bool) -> None:
    draft = draft_of(flat, metadata)

    def attempt() -> None:
        with open_sink(f, draft.file_size, durable=durable) as sink:
            write_values(sink, draft, flat.values)

    retrying_paths(attempt, f)


def write_values(sink: Sink | None, draft: Draft, values: Sequence[Any], observe: Observer | None = None) -> None:
    """Without a sink, it only seals `draft`."""
    if (image := image_of(draft.entries, values)) is not None:
        write_file(sink, draft, image, observe)
        return

    def fill(index: int, start: int, out: memoryview) -> None:
        transfer.gather(values[index], start, out, non_blocking=buffers.non_blocking)

    with ring_for(value.device for value in values if isinstance(value, Tensor) and not value.is_cpu) as ring:
        buffers = ring or Buffers(draft.file_size - draft.data_start)
        write_file(sink, draft, Live(fill, buffers), observe)
