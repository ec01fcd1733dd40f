"""Incremental saves on one rank: tensors that do not change get a file of their own, which later saves share."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from safeckpt.commit.incremental import SMALLEST_SHARED, Sharing
from safeckpt.core.flat import Flat
from safeckpt.errors import CheckpointError
from safeckpt.format.entries import HOST
from safeckpt.format.header import Draft, Header, checksums_by_name, read_header
from safeckpt.format.manifest import PIECES, shards_behind
from safeckpt.format.shard_map import tensor_of
from safeckpt.format.tree import Tree, flat_tree
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.tensorio.read.rank_shards import OUTLINE
from safeckpt.training.entries import TensorFile
from safeckpt.training.history import History
from safeckpt.training.save_plan import Division, SavePlan

# Counters and statistics are smaller. One that changed now and then would have the whole file written again.
_SMALLEST_APART = 1 << 10


def _halves_of(name: str, role: str) -> list[str]:
    """The names for the tensors that change, and for the others."""
    return (
        [name, f"{name.removesuffix('.safetensors')}.unchanged.safetensors"] if role == PIECES else shards_behind(name)
    )


def _tensor_in(name: str, role: str) -> str:
    """All that a rank has of a sharded tensor stays together."""
    return tensor_of(name) if role == PIECES else name


class Incremental:
    def __init__(self) -> None:
        self.sharing = Sharing()
        self.is_new = True
        self._histories: dict[str, History] = defaultdict(History)
        self._roles: dict[str, str] = {}

    def lay_out(self, plan: SavePlan, earlier: Sequence[str]) -> SavePlan:
        """`earlier` are checkpoints to learn from first, oldest first, so that a restart keeps their layout."""
        self.is_new, self._roles = False, {}
        files, divided = list[TensorFile](), dict[str, Division]()
        for file in plan.files:
            if (total := sum(entry.nbytes for entry in file.flat.entries)) < SMALLEST_SHARED:
                files.append(file)
                continue
            self._roles[file.name] = file.role
            for folder in earlier:
                self._note(file.name, _headers_in(folder, {file.name, *_halves_of(file.name, file.role)}))
            history, is_frozen = self._histories[file.name], len(file.frozen) == len(file.flat.entries)
            seems_unchanged = not history.apart and history.seems_unchanged(file.name, is_frozen=is_frozen)
            if apart := frozenset() if seems_unchanged else self._to_keep_apart(file, total):
                changing, unchanged = _halves(file, apart)
                divided[file.name] = Division([changing.name, unchanged.name], apart)
                is_idle = history.seems_unchanged(changing.name, is_frozen=False)
                files += (_expecting(changing, history, is_idle), _expecting(unchanged, history, True))
            else:
                files.append(_expecting(file, history, seems_unchanged))
        return dataclasses.replace(plan, files=files, divided=divided)

    def _to_keep_apart(self, file: TensorFile, total: int) -> frozenset[str]:
        sizes, frozen = defaultdict[str, int](int), set()
        for index, entry in enumerate(file.flat.entries):
            if entry.device != HOST and (entry.nbytes >= _SMALLEST_APART or file.role == PIECES):
                sizes[name := _tensor_in(entry.name, file.role)] += entry.nbytes
                frozen |= {name} if index in file.frozen else set()
        apart = self._histories[file.name].to_keep_apart(sizes, frozen, total)
        if apart and file.single_file_for:
            _mention_single_file(file.name, file.single_file_for)
        is_all = file.role == PIECES and len(apart) == len(sizes)
        return frozenset() if file.single_file_for or OUTLINE in file.marks or is_all else apart

    def note(self, drafts: Mapping[str, Draft]) -> None:
        """Of the files that `lay_out` has planned, once they are written."""
        for name, role in self._roles.items():
            self._note(name, {each: drafts[each] for each in (name, *_halves_of(name, role)) if each in drafts})

    def _note(self, name: str, files: Mapping[str, Header | Draft]) -> None:
        role, checksums, apart = self._roles[name], defaultdict[str, dict[str, bytes]](dict), frozenset[str]()
        for each, file in files.items():
            for stored, packed in checksums_by_name(file).items():
                checksums[_tensor_in(stored, role)][stored] = packed
            if each == _halves_of(name, role)[1]:
                apart = frozenset(_tensor_in(entry.name, role) for entry in file.entries)
        if files:
            self._histories[name].note(
                {each: file.digest or "" for each, file in files.items()}, dict(checksums), apart
            )


def _headers_in(folder: str, names: set[str]) -> dict[str, Header]:
    headers = {}
    for name in sorted(names):
        try:
            with fs.open_file(path := fs.join(folder, name)) as source:
                headers[name] = read_header(source)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, CheckpointError) as error:  # which costs a write at most
            logger.info("Could not learn from %s which tensors change: %s", path, error)
    return headers


def _expecting(file: TensorFile, history: History, seems_unchanged: bool) -> TensorFile:
    return dataclasses.replace(file, last_checksum=history.files.get(file.name, "") if seems_unchanged else "")


def _halves(file: TensorFile, apart: frozenset[str]) -> tuple[TensorFile, TensorFile]:
    names, entries = _halves_of(file.name, file.role), file.flat.entries
    changing, unchanged = (
        [n for n, entry in enumerate(entries) if (_tensor_in(entry.name, file.role) in apart) == is_apart]
        for is_apart in (False, True)
    )

    def half(number: int, indices: list[int], tree: Tree) -> TensorFile:
        flat = Flat([entries[n] for n in indices], [file.flat.values[n] for n in indices], tree, {})
        watched, masks = ({at for at, n in enumerate(indices) if n in some} for some in (file.parameters, file.masks))
        # The second mark keeps a reader from holding the tree to this file alone.
        marks = {} if file.role == PIECES else {"shard": f"{number + 1}/2", OUTLINE: "1"}
        return TensorFile(names[number], flat, [file.paths[n] for n in indices], watched, masks, file.role, marks)

    tree = flat_tree(len(changing)) if file.role == PIECES else file.flat.tree.reordered([*changing, *unchanged])
    return half(0, changing, tree), half(1, unchanged, flat_tree(len(unchanged)))


@functools.cache
def _mention_single_file(name: str, library: str) -> None:
    logger.warning(
        "%s cannot read shards, so an incremental save writes all of %s if any of it changes.", library, name
    )
