"""The index of a sharded folder, and the names in the Hugging Face layout."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from safeckpt.errors import CorruptCheckpointError, damaged
from safeckpt.format import json_text
from safeckpt.format.entries import Entry

WEIGHTS = "model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
EMBEDDING_MODULES = "modules.json"
"""It shows a folder to be sentence-transformers'."""
SAVED_BESIDE = "saved_beside.txt"
"""With a whole state in a subfolder: the checksum of the weights at the top, which another tool may replace."""
INDEX_SUFFIX = ".index.json"
CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")

# In the order that from_pretrained looks, so that a folder means the same to both.
WEIGHT_NAMES = tuple(
    name + suffix
    for name in (
        WEIGHTS,
        ADAPTER_WEIGHTS,
        DIFFUSERS_WEIGHTS,
        "pytorch_model.bin",
        "adapter_model.bin",
        "diffusion_pytorch_model.bin",
    )
    for suffix in ("", INDEX_SUFFIX)
)

SHARD_NAME = re.compile(r"(diffusion_pytorch_)?model(-v\d+)?-\d{5,}-of-\d{5,}\.safetensors")

_UNITS = {"B": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("KMGT", 1)
    for suffix, base in (("B", 1000), ("IB", 1024))
}


@dataclass
class Index:
    weight_map: dict[str, str]
    """The shard that holds each tensor."""
    digests: dict[str, str] | None
    """In our own index: each shard, in order, with its header's checksum."""

    @property
    def shards(self) -> list[str]:
        return list(dict.fromkeys(self.weight_map.values()) if self.digests is None else self.digests)


def shard_names(count: int, generation: int, name: str = WEIGHTS) -> list[str]:
    stem = name.removesuffix(".safetensors") + f"-v{generation}" * (generation > 1)
    return [f"{stem}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([A-Za-z]*)", str(size).strip())
    unit = _UNITS.get(match[2].upper() or "B") if match else None
    if match is None or unit is None or float(match[1]) * unit < 1:
        raise ValueError(f"max_shard_size is {size!r}. Pass a number of bytes, or a size such as '5GB' or '500MiB'.")
    return int(float(match[1]) * unit)


def split_into_shards(entries: Sequence[Entry], limit: int | None) -> list[slice]:
    """Consecutive entries of at most `limit` bytes. A larger tensor gets a shard to itself."""
    starts, size = [0], 0
    for position, entry in enumerate(entries):
        if limit is not None and size and entry.nbytes and size + entry.nbytes > limit:
            starts.append(position)
            size = 0
        size += entry.nbytes
    return list(map(slice, starts, [*starts[1:], len(entries)]))


def dump_index(shards: Mapping[str, Sequence[Entry]], digests: Mapping[str, str]) -> bytes:
    index = {
        "metadata": {"total_size": sum(entry.nbytes for entries in shards.values() for entry in entries)},
        "weight_map": {entry.name: shard for shard, entries in shards.items() for entry in entries},
        "safeckpt": {"shards": [{"file": shard, "header": digest} for shard, digest in digests.items()]},
    }
    return json.dumps(index, indent=2).encode() + b"\n"


def parse_index(name: str, content: bytes | bytearray) -> Index:
    try:
        stored = json_text.loads_file(content)
        if not isinstance(stored, dict) or not isinstance(stored.get("weight_map"), dict):
            raise CorruptCheckpointError(
                "this JSON file has no weight_map, so it is not the index of a sharded checkpoint. "
                "Pass the weights, or their folder.",
                path=name,
            )
        own = stored.get("safeckpt")
        digests = None if own is None else {shard["file"]: shard["header"] for shard in own["shards"]}
        index = Index(stored["weight_map"], digests)
        for shard in (*index.weight_map.values(), *(digests or ())):
            check_file_name(shard)
        if not index.shards:
            raise ValueError("it lists no shard")
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(name, f"the index is not valid: {error}.") from error
    return index


def check_file_name(name: Any) -> None:
    # By name alone: a Hub cache rightly links each shard to a file elsewhere. Windows' rules cover both systems.
    path = PureWindowsPath(name) if isinstance(name, str) and "\0" not in name else None
    if path is None or not path.parts or path.anchor or ".." in path.parts or not json_text.is_unicode(name):
        raise ValueError(f"{name!r} is not a file within its folder")
