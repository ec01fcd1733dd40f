"""One torch.save file for each rank, with DTensors in it."""

import math
import re
from collections import OrderedDict
from typing import Any

from safeckpt.errors import damaged, some_of
from safeckpt.format.boxes import Box, is_tiling, whole
from safeckpt.format.deferred import Unreadable
from safeckpt.format.keys import WEIGHT
from safeckpt.format.structure import joined, label_of
from safeckpt.layouts.engines.archives import (
    Archives,
    as_expected,
    as_number,
    missing,
    of_another_step,
    require_one_step,
)
from safeckpt.layouts.engines.names import RANK_FILE, EngineFiles, not_read
from safeckpt.layouts.torch_save.records import Record
from safeckpt.layouts.torch_save.stored import Joined, Shard, StoredTensor
from safeckpt.layouts.torch_save.values import LocalShard
from safeckpt.runtime.log import logger
from safeckpt.storage import fs

_COUNTERS = frozenset({"step", "global_step", "global_steps", "last_epoch", "num_batches_tracked"})
# In the name of a file. verl's extra_state has the scheduler and the rank's random state.
_EACH_RANKS_OWN = re.compile(r"extra_state|rng|random|loader")
_DIFFERS_BY_RANK = re.compile(r"running_(mean|var)$|rng|random")


def read_rank_files(files: EngineFiles, archives: Archives, rank: int) -> Any:
    matches = sorted(filter(None, map(RANK_FILE.fullmatch, files.names)), key=lambda match: int(match["rank"]))
    counts = {match["count"] for match in matches}
    if len(counts) > 1 or len({int(match["rank"]) for match in matches}) < len(matches):
        path = fs.join(files.folder, matches[-1][0])
        raise of_another_step(path, "the names are those of several saves, such as on other numbers of ranks")
    first = matches[0]

    def path_of(number: int) -> str:
        digits = str(number).zfill(len(first["rank"]))
        return fs.join(files.folder, first[0][: first.start("rank")] + digits + first[0][first.end("rank") :])

    for number in range(min(int(first["count"] or 0), len(matches) + 1) or len(matches)):
        if number == len(matches) or int(matches[number]["rank"]) != number:
            raise missing(path_of(number))
    paths = [fs.join(files.folder, match[0]) for match in matches]
    states = [archives.value(path) for path in paths]
    is_own = bool(_EACH_RANKS_OWN.search(first["stem"]))
    joining = _Joining(paths, path_of(len(paths)), archives, rank % len(paths) if is_own else 0)
    with as_expected(paths[0], "torch"):
        state = joining.value(states, "")
    odd = [path for path in joining.differing if not is_own and not _DIFFERS_BY_RANK.search(path)]
    if shards := [path for path in odd if WEIGHT.search(path) or not joining.has_dtensors]:
        variant = f"the ranks have plain tensors of their own at {shards[0]!r}, with no record of their places"
        raise not_read(paths[0], f"{variant}, as FSDP1 and Megatron write them")
    if odd and not rank:
        logger.warning("%s: the ranks have different %s, and these are rank 0's.", paths[0], some_of(odd, 3))
    return state


class _Joining:
    def __init__(self, paths: list[str], next_path: str, archives: Archives, rank: int) -> None:
        """Of what is not sharded, `rank`'s is taken."""
        self._paths, self._next_path, self._archives, self._rank = paths, next_path, archives, rank
        self._done: dict[tuple[int, ...], Any] = {}
        self._ties: dict[tuple[Any, ...], Joined] = {}
        self.has_dtensors = False
        self.differing: list[str] = []

    def value(self, values: list[Any], path: str) -> Any:
        """From each rank's."""
        if (key := tuple(map(id, values))) not in self._done or type(values[0]) in (int, float):
            self._done[key] = values, self._joined(values, path)
        return self._done[key][1]

    def _joined(self, values: list[Any], path: str) -> Any:
        first = values[0]
        if any(isinstance(each, Unreadable) and "ShardedTensor" in each.reason for each in values):
            raise not_read(self._paths[0], "FSDP1 wrote it with ShardedTensor")
        if any(type(each) is LocalShard for each in values):
            self._require(values, path, lambda each: type(each) is LocalShard and (each.shape, each.local.dtype))
            return self._dtensor(values, path)
        if type(first) in (dict, OrderedDict) and any(map(_holds_tensors, values)):
            self._require(values, path, lambda each: isinstance(each, dict) and set(each))
            items = {
                key: self.value([each[key] for each in values], joined(path, label_of(key, position)))
                for position, key in enumerate(first)
            }
            made = type(first)(items)
            getattr(made, "__dict__", {}).update(getattr(first, "__dict__", {}))
            return made
        if type(first) in (list, tuple) and any(map(_holds_tensors, values)):
            self._require(values, path, lambda each: type(each) is type(first) and len(each))
            parts = enumerate(zip(*values, strict=True))
            return type(first)(self.value(list(items), joined(path, str(number))) for number, items in parts)
        if path.rpartition(".")[2] in _COUNTERS and self._archives.verify:
            require_one_step(dict(zip(self._paths, map(as_number, values), strict=True)), repr(path))
        elif type(first) is StoredTensor and len(set(map(_mark_of, values))) > 1:
            self._require(values, path, lambda each: getattr(each, "shape", None))
            self.differing.append(path)
        return values[self._rank]

    def _require(self, values: list[Any], path: str, trait: Any) -> None:
        for file, value in zip(self._paths, values, strict=True):
            if trait(value) != trait(values[0]):
                fact = f"it holds something else at {path or 'the top'!r} than {self._paths[0]}"
                raise not_read(file, f"{fact}, as under FSDP1 or pipeline parallelism, or in a mix of two saves")

    def _dtensor(self, values: list[LocalShard], path: str) -> Joined:
        self.has_dtensors, shape = True, values[0].shape
        held: dict[Box, StoredTensor] = {}
        for file, value in zip(self._paths, values, strict=True):
            box, ranks = _box_of(value, file, path)
            if ranks > len(self._paths):
                raise missing(self._next_path)
            if box.numel != value.local.numel or (box.numel and box.sizes != value.local.shape):
                raise damaged(file, f"its part of {path!r} does not have the shape that its placement gives.")
            twin = held.setdefault(box, value.local) if box.numel else value.local
            is_all_of_both = twin.nbytes == twin.storage.size == value.local.storage.size
            if self._archives.verify and is_all_of_both and twin.storage.crc != value.local.storage.crc:
                raise of_another_step(file, f"its replica of {path!r} differs from that of {twin.storage.source.name}")
        if not is_tiling(shape, held):
            raise damaged(self._paths[0], f"the ranks' parts of {path!r} leave a gap. One file is a copy of another.")
        shards = [Shard(*each) for each in held.items()]
        made = Joined(shape, values[0].local.dtype, values[0].local.device, lambda: shards)
        return self._ties.setdefault((shape, *shards), made) if shards else made


def _mark_of(tensor: Any) -> object:
    """Equal for tensors with the same bytes, where they fill their storages."""
    if type(tensor) is not StoredTensor:
        return None
    return tensor.shape, tensor.strides, tensor.offset, tensor.storage.crc or id(tensor.storage) * tensor.storage.size


def _holds_tensors(value: Any) -> bool:
    """Or counters. Anything else may differ from rank to rank in any way."""
    seen, stack = set(), [value]
    while stack:
        if isinstance(each := stack.pop(), (StoredTensor, Unreadable)):
            return True
        if isinstance(each, (dict, list, tuple)) and id(each) not in seen:
            if isinstance(each, dict) and not _COUNTERS.isdisjoint(each):
                return True
            seen.add(id(each))
            stack += each.values() if isinstance(each, dict) else each
    return False


def _box_of(shard: LocalShard, file: str, path: str) -> tuple[Box, int]:
    """Also gives the number of ranks in its mesh."""
    spec = shard.spec.state
    mesh, placements = spec["mesh"].state, spec["placements"]
    counts, coordinates = _mesh_shape(mesh), mesh["_coordinate_on_dim"]
    for each in placements:
        if each.class_name not in ("Shard", "_StridedShard", "Replicate"):
            raise not_read(file, f"{path!r} has the placement {each.class_name}")
    # torch 2.10 also records the order that a _StridedShard implies, in which it comes last.
    is_strided = [each.class_name == "_StridedShard" and each.state["split_factor"] != 1 for each in placements]
    for order in (list(each.arguments[1]) for each in spec.get("shard_order") or ()):
        if order != sorted(order, key=lambda mesh_dim: (is_strided[mesh_dim], mesh_dim)):
            raise not_read(file, f"{path!r} is sharded with a shard_order of its own")
    cuts = [
        (each.state["dim"] % len(shard.shape), each.state.get("split_factor", 1), count, coordinate)
        for each, count, coordinate in zip(placements, counts, coordinates, strict=True)
        if each.class_name != "Replicate"
    ]
    # FSDP2 cuts what tensor parallelism has cut already, and calls that strided.
    for number, (dim, factor, *_) in enumerate(cuts):
        later = [cut for cut in cuts[number + 1 :] if cut[0] == dim]
        is_fsdps = factor == math.prod(cut[2] for cut in later) and all(cut[1] == 1 for cut in later)
        if factor != 1 and not (is_fsdps and shard.shape[dim] % factor == 0):
            raise not_read(file, f"{path!r} has a _StridedShard placement other than FSDP2's over even shards")
    box = whole(shard.shape)
    for dim, _, count, coordinate in sorted(cuts, key=lambda cut: cut[1] != 1):
        if type(coordinate) is not int or not 0 <= coordinate < count:
            raise ValueError("a rank lies outside its mesh")
        size = -(-box.sizes[dim] // count)
        start = min(size * coordinate, box.sizes[dim])
        box = box.narrowed(dim, start, min(size, box.sizes[dim] - start))
    return box, math.prod(counts)


def _mesh_shape(mesh: dict[str, Any]) -> list[int]:
    """torch has kept it in a tensor, in one layout, and in a layout for each dimension."""
    if "_layout" not in mesh:
        return [_product(size) for size in mesh["mesh"].arguments[2]]
    layout: Record = mesh["_layout"]
    sizes = [axis.state["shape"] for axis in layout.state["axes"]] if "axes" in layout.state else layout.state["shape"]
    return [_product(size) for size in ([sizes] if type(sizes) is int else sizes)]


def _product(sizes: Any) -> int:
    if type(sizes) is int and sizes > 0:
        return sizes
    return math.prod(map(_product, tuple.__iter__(sizes)))
