"""torch.distributed.checkpoint: a pickle of metadata, and files of torch.save archives in a row."""

import io
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from safeckpt.errors import damaged
from safeckpt.format.boxes import Box, is_tiling
from safeckpt.format.dtypes import DTYPES
from safeckpt.format.index import check_file_name
from safeckpt.format.limits import MAX_NESTING, MAX_PICKLE_BYTES
from safeckpt.format.strides import checked_sizes
from safeckpt.layouts.engines.archives import Archives, as_number, missing, require_one_step
from safeckpt.layouts.engines.names import DCP_METADATA, LIGHTNING_REST, EngineFiles, not_read
from safeckpt.layouts.torch_save.archive import blaming_the_file
from safeckpt.layouts.torch_save.records import Parsed, Record
from safeckpt.layouts.torch_save.stored import Joined, Shard, StoredTensor
from safeckpt.storage import fs

_INVALID = "this is not valid metadata of torch.distributed.checkpoint"
# An empty dict leaves a gap in a list. Longer gaps are damage.
_LONGEST_GAP = 10_000
# By how many bytes a chunk may be larger than its archive, as one that was made with `expand` is.
_MOST_EXPANDED = 64 << 20


class _Range(NamedTuple):
    path: str
    start: int
    size: int


_Ranges: TypeAlias = dict[tuple[str, tuple[int, ...]], _Range]
"""By a key and the offsets of its chunk."""


class _Item(NamedTuple):
    place: tuple[str | int, ...]
    """The keys that lead to it."""
    dtype: str | None
    """None for a value that is no tensor."""
    shape: tuple[int, ...]
    chunks: dict[Box, _Range]


def read_dcp(files: EngineFiles, archives: Archives) -> dict[str, Any]:
    items: dict[str, _Item] = {}
    ranges: set[_Range] = set()
    paths = _metadata_of(files)
    for path in paths:
        source = archives.source(path)
        with blaming_the_file(path, _INVALID):
            metadata = Parsed(io.BytesIO(source.read(0, source.extent(MAX_PICKLE_BYTES)))).value.state
            ranges.update((own := _ranges(metadata, files.folder, path)).values())
            for name, item in _items(metadata, own):
                if (known := items.setdefault(name, item))[:3] != item[:3]:
                    raise ValueError(f"it disagrees with another rank's on {name!r}")
                known.chunks.update(item.chunks | known.chunks)
    _check_sizes(ranges, archives, paths[0])
    archives.listed.append(lambda: sorted(ranges))
    values = {item.place: _value(name, item, archives, paths, files.folder) for name, item in items.items()}
    if archives.verify:
        _check_steps(items, values)
    with blaming_the_file(paths[0], _INVALID):
        state: dict[str, Any] = _nested(values)
    if LIGHTNING_REST in files.names and type(rest := archives.value(fs.join(files.folder, LIGHTNING_REST))) is dict:
        state = rest | state
    return state


def _metadata_of(files: EngineFiles) -> list[str]:
    """With `use_collectives=False` each rank writes its own."""
    ranks = {int(match["rank"]) for match in map(DCP_METADATA.fullmatch, files.names) if match and match["rank"]}
    if ".metadata" in files.names:
        return [fs.join(files.folder, ".metadata")]
    if not ranks:
        reason = "this file is missing. Either the save did not finish, or a copy left out the hidden files."
        raise damaged(fs.join(files.folder, ".metadata"), reason, "unfinished")
    starts = (name.removeprefix("__").partition("_")[0] for name in files.names if name.endswith(".distcp"))
    ranks.update(int(start) for start in starts if start.isdecimal())
    return [fs.join(files.folder, f"__{rank}.metadata") for rank in range(min(max(ranks), len(ranks)) + 1)]


def _sizes(size: Record) -> tuple[int, ...]:
    return checked_sizes(size.arguments[0])


def _ranges(metadata: dict[str, Any], folder: str, path: str) -> _Ranges:
    ranges = {}
    for index, info in metadata["storage_data"].items():
        if type(info.state) is not dict or info.state.get("transform_descriptors"):
            raise not_read(path, "torch.distributed.checkpoint wrote it compressed or with another extension")
        if info.state["relative_path"].endswith("safetensors"):
            raise not_read(path, "torch.distributed.checkpoint wrote it with serialization_format=SAFETENSORS")
        check_file_name(name := info.state["relative_path"])
        offsets = _sizes(index.state["offset"]) if index.state.get("offset") else ()
        place = checked_sizes([info.state["offset"], info.state["length"]])
        ranges[index.state["fqn"], offsets] = _Range(fs.join(folder, name), *place)
    return ranges


def _items(metadata: dict[str, Any], ranges: _Ranges) -> Iterator[tuple[str, _Item]]:
    places = metadata["planner_data"]
    for name, stored in metadata["state_dict_metadata"].items():
        place = tuple(places[name]) if type(places) is dict and places else (name,)
        if ".".join(map(str, place)) != name or not {*map(type, place)} <= {str, int} or len(place) > MAX_NESTING:
            raise ValueError(f"it has two different names for {name!r}")
        if stored.class_name == "BytesStorageMetadata":
            yield name, _Item(place, None, (), {Box((), ()): ranges[name, ()]})
            continue
        properties = stored.state["properties"].state
        dtype = (properties["dtype"] if type(properties) is dict else properties[0]).name.removeprefix("torch.")
        if dtype not in DTYPES:
            raise ValueError(f"{name!r} has the dtype {dtype!r}")
        boxes = [Box(_sizes(each.state["offsets"]), _sizes(each.state["sizes"])) for each in stored.state["chunks"]]
        shape = _sizes(stored.state["size"])
        if any(len(box.offsets) != len(shape) or len(box.sizes) != len(shape) for box in boxes):
            raise ValueError(f"a chunk of {name!r} has another number of dimensions")
        yield name, _Item(place, dtype, shape, {box: ranges[name, box.offsets] for box in boxes if box.numel})
    if lost := {name for name, _ in ranges} - metadata["state_dict_metadata"].keys():
        raise ValueError(f"it has data for {min(lost)!r}, and no such key")


def _check_sizes(ranges: set[_Range], archives: Archives, metadata: str) -> None:
    ends: dict[str, int] = defaultdict(int)
    for each in sorted(ranges):
        if each.start < ends[each.path]:
            raise damaged(metadata, f"its ranges within {each.path} overlap.")
        ends[each.path] = each.start + each.size
    for path in sorted(ends):
        if not fs.is_file(path):
            raise missing(path).with_note(f"{metadata} lists it.")
        if (size := archives.source(path).extent(2**63)) < ends[path]:
            reason = f"it has {size:,} bytes, and {metadata} counts on {ends[path]:,}. It is cut short, or another's."
            raise damaged(path, reason)


def _value(name: str, item: _Item, archives: Archives, metadata: list[str], folder: str) -> Any:
    if item.dtype is None:
        return archives.value(*item.chunks[Box((), ())])
    if not is_tiling(item.shape, item.chunks):
        if not metadata[0].endswith("/.metadata"):
            raise missing(fs.join(folder, f"__{len(metadata)}.metadata"))
        raise damaged(metadata[0], f"the chunks of {name!r} leave a gap or overlap.")
    for box, (path, _, size) in item.chunks.items():
        if box.numel * DTYPES[item.dtype].itemsize > size + _MOST_EXPANDED:
            raise damaged(metadata[0], f"it has {name!r} larger than its place in {path}.")
    return Joined(item.shape, item.dtype, "cpu", archives.remembered(partial(_shards, name, item, archives)))


def _shards(name: str, item: _Item, archives: Archives) -> list[Shard]:
    shards = [Shard(box, archives.chunk(*place)) for box, place in item.chunks.items()]
    for (box, tensor), place in zip(shards, item.chunks.values(), strict=True):
        if type(tensor) is not StoredTensor or (tensor.dtype, tensor.shape) != (item.dtype, box.sizes):
            raise damaged(place.path, f"it does not have {name!r} where the .metadata says. One of them is damaged.")
    return shards


def _check_steps(items: dict[str, _Item], values: dict[tuple[str | int, ...], Any]) -> None:
    """The files carry no mark of their save. But an optimizer's counters, which are spread over them, may tell."""
    by_optimizer: dict[object, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for item in items.values():
        if item.place[-1] == "step" and item.place[-3:-2] == ("state",) and len(item.chunks) == 1:
            (where,) = item.chunks.values()
            by_optimizer[item.place[:-3]][where.path].append(as_number(values[item.place]))
    for by_file in by_optimizer.values():
        # Parameters may have taken different numbers of steps, but hardly file by file.
        if all(len(set(steps)) == 1 for steps in by_file.values()):
            require_one_step({path: steps[0] for path, steps in by_file.items() if len(steps) > 1}, "optimizer's step")


def _nested(values: dict[tuple[str | int, ...], Any], depth: int = 0) -> Any:
    """All of `values` have the same first `depth` keys."""
    if any(len(place) == depth for place in values):
        (value,) = values.values()
        return value
    groups: dict[Any, dict[tuple[str | int, ...], Any]] = defaultdict(dict)
    for place, value in values.items():
        groups[place[depth]][place] = value
    children = {key: _nested(group, depth + 1) for key, group in groups.items()}
    if not children or not all(type(key) is int for key in children):
        return _as_optimizer_had_it(children)
    if min(children) < 0 or max(children) > len(children) + _LONGEST_GAP:
        raise ValueError("a list lacks most of its items")
    return [children.get(number) for number in range(max(children) + 1)]


def _as_optimizer_had_it(state: dict[Any, Any]) -> dict[Any, Any]:
    """Numbers as keys have become strings, and an empty dict has vanished."""
    groups = state.get("param_groups")
    if type(groups) is not list or not all(type(each) is dict and type(each.get("params")) is list for each in groups):
        return state
    numbers = {str(key): key for group in groups for key in group["params"] if type(key) is int}
    return state | {"state": {numbers.get(key, key): each for key, each in state.get("state", {}).items()}}
