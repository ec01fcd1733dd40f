"""Joining the shards of an index into one checkpoint, once they are shown to belong together."""

from collections.abc import Mapping

from safeckpt.errors import RESTORE, CorruptCheckpointError, damaged, some_of
from safeckpt.format.header import Header
from safeckpt.format.index import Index
from safeckpt.format.structure import Structure
from safeckpt.format.tree import Node
from safeckpt.storage import fs
from safeckpt.tensorio.read.checkpoint import Checkpoint, SafetensorsPart, combined, stored_tree


def check_present(path: str, index: Index) -> None:
    present = fs.for_each(fs.is_file, [fs.join(fs.parent(path), shard) for shard in index.shards])
    missing = [shard for shard, is_there in zip(index.shards, present, strict=True) if not is_there]
    if missing:
        raise damaged(
            path,
            f"{len(missing)} of its {len(index.shards)} shards are missing: {some_of(missing)}. A copy or "
            f"a download did not finish.",
        )


def joined(path: str, index: Index, members: Mapping[str, Checkpoint], *, verify: bool) -> Checkpoint:
    headers = {shard: _header(member) for shard, member in members.items()}
    if index.digests is None and not any(header and "shard" in header.own for header in headers.values()):
        return _third_party(path, index, members)
    if (difference := _difference(index, headers)) is None:
        parts = [member.parts[0] for member in members.values()]
        return Checkpoint(path, "safeckpt", parts, stored_tree, next(iter(members.values())).metadata)
    if verify:
        raise CorruptCheckpointError(
            f"{difference}.",
            path=path,
            advice=f"{RESTORE} If another tool rewrote the folder, load(..., verify=False) reads its plain tensors.",
        )
    return _third_party(path, index, members)


def _header(member: Checkpoint) -> Header | None:
    part = member.parts[0]
    return part.header if isinstance(part, SafetensorsPart) else None


def _difference(index: Index, headers: Mapping[str, Header | None]) -> str | None:
    """How one of our folders differs from what was written, if it does."""
    if index.digests is None:
        return "the index has lost the checksums of its shards"
    held: dict[str, str] = {}
    for number, (shard, header) in enumerate(headers.items(), 1):
        if header is None or header.digest != index.digests[shard]:
            return f"the shard {shard!r} is not the one that was saved with this index"
        if header.own.get("shard") != f"{number}/{len(headers)}":
            return "the index does not list all its shards in order"
        held |= {entry.name: shard for entry in header.entries}
    return None if held == index.weight_map else "the weight_map does not agree with the shards"


def _third_party(path: str, index: Index, members: Mapping[str, Checkpoint]) -> Checkpoint:
    def make_root(structure: Structure, roots: list[Node]) -> Node:
        held = {shard: structure.by_label(root) for shard, root in zip(members, roots, strict=True)}
        absent = [name for name, shard in index.weight_map.items() if name not in held.get(shard, ())]
        if absent:
            raise damaged(
                path,
                f"{some_of(absent)} cannot be found where the index says, as in "
                f"{index.weight_map[absent[0]]!r}. The files come from different saves.",
            )
        items = {name: held[shard][name] for name, shard in index.weight_map.items()}
        for tensors in held.values():  # from_pretrained also reads what the index leaves out
            items |= {name: node for name, node in tensors.items() if name not in items}
        return ["dict", *(part for item in items.items() for part in item)]

    opened = list(members.values())
    return combined(path, opened[0].format, opened, make_root)
