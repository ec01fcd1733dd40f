"""What a rank tells the others of its stages, and of their optimizers and schedulers."""

import json
from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from safeckpt.core.capture import Capture, Leaf
from safeckpt.core.flatten import flatten
from safeckpt.core.kinds.base import Blob, Refusal
from safeckpt.core.parallel.modules import plain_model
from safeckpt.core.parallel.optimizers import bare, parameters_of
from safeckpt.core.sharing import view_key
from safeckpt.core.stage_parts import Part, StageParts
from safeckpt.core.state_index import StateIndex, memories_of, memory_of
from safeckpt.core.tensors import transfer
from safeckpt.core.tensors.sharded import ABSENT, Sharded, shards_to_fill
from safeckpt.distributed.pipeline.forms import Form, content_of, pairs_of, record_of, with_leaves
from safeckpt.distributed.replicas import fingerprint
from safeckpt.format.boxes import whole
from safeckpt.format.structure import joined
from safeckpt.format.tree import MAPPINGS, TRAINABLE, Node, tag_of

# Up to this size, a counter or the like goes into the skeleton. In a file of shards, it would have every rank that
# resumes open that file.
_LARGEST_TOLD = 256
_SAMPLED = 4


class Description:
    def __init__(self, parts: StageParts, state_index: StateIndex) -> None:
        self._parts, self._state_index = parts, state_index
        self.key = str(state_index.stage_numbers)
        """The same on the ranks that hold the same stages."""
        self._last_stage = max(state_index.stage_numbers, default=0)
        every = (*parts.models, *parts.optimizers, *parts.schedulers)
        self._captures = {id(each): self._captured(each, part) for part in every for each in part.members}
        self._ties = _ties_among([leaf for capture in self._captures.values() for leaf in capture.leaves])
        self._buffers = memories_of(state_index.buffers().values())
        self._parameters: set[Hashable] = set()
        self._stages: dict[tuple[str, str], int] = {}
        self._numbers: dict[str, int] = {}
        self.forms: list[Form] = []
        self._held: list[tuple[int, list[Any]]] = []
        self._buffer_digests: dict[int, str] = {}
        self._buffer_memories: dict[int, Hashable] = {}
        self.listing: list[str] = []
        """What all the ranks of these stages must agree in."""
        self.told: dict[str, Any] = {
            "models": {part.path: [self._stage(each, part.path) for each in part.members] for part in parts.models},
            "optimizers": {
                part.path: [self._optimizer(each, part.path) for each in part.members] for part in parts.optimizers
            },
            "schedulers": {
                part.path: [self._scheduler(each, part.path) for each in part.members] for part in parts.schedulers
            },
            "forms": [form.node for form in self.forms],
            "values": [number for number, _ in self._held],
            "buffers": {str(number): digest for number, digest in self._buffer_digests.items()},
        }
        """A value is referred to by its position in "values", which has the number of its form."""

    def _captured(self, member: Any, part: Part) -> Capture:
        value = member.submod if part in self._parts.models else member
        return Capture(value, False, None, self._state_index, path=part.path)

    def own(self, number: int, *, is_first: bool) -> tuple[Form, list[Any]]:
        """Replicas' buffers may differ, as BatchNorm's do. The whole model has those of the first."""
        form, tensors = self._held[number]
        return self.forms[form], tensors if is_first or number not in self._buffer_digests else [ABSENT]

    def buffers_like(self, first: dict[str, Any]) -> set[Hashable]:
        """The memories of those that are the same as in the description of the stages' first rank."""
        digests = self._buffer_digests.items()
        return {self._buffer_memories[number] for number, digest in digests if first["buffers"][str(number)] == digest}

    def _value(self, node: Node, label: str) -> int:
        tensors: list[Any] = []

        def record(leaf: Leaf) -> dict[str, Any]:
            is_placed = self._is_placed(leaf.value)
            tensors.extend([_as_sharded(leaf.value, self._buffers)] if is_placed else ())
            return record_of(leaf, self._ties.get(leaf), with_data=not is_placed)

        text = json.dumps(with_leaves(node, record))
        if (form := self._numbers.setdefault(text, len(self.forms))) == len(self.forms):
            self.forms.append(Form(json.loads(text), self.key))
        if type(node) is Leaf and tensors and (memory := memory_of(node.value)) in self._buffers:
            self._buffer_memories[len(self._held)] = memory
            self._buffer_digests[len(self._held)] = fingerprint(flatten(node.value))
        self._held.append((form, tensors))
        self.listing.append(" ".join([label, *self.forms[form].placed]))
        return len(self._held) - 1

    def _is_placed(self, value: Tensor | Blob) -> bool:
        """Whether it stays with its holders, who write it."""
        if isinstance(value, Blob) or not value.numel():
            return False
        if type(value) is Sharded or value.nbytes > _LARGEST_TOLD:
            return True
        return (memory := memory_of(value)) in self._parameters or memory in self._buffers

    def _settings(self, node: Node, label: str) -> Node:
        told = with_leaves(node, lambda leaf: record_of(leaf, None, with_data=True))
        self.listing += [f"{label}.{key} = {content_of(value)}" for key, value in pairs_of(told)]
        return told

    def _sample(self, number: int) -> str | None:
        """A few values from the corner of its first tensor, if this rank has that corner."""
        for box, shard in chain.from_iterable(map(shards_to_fill, self._held[number][1][:1])):
            if not any(box.offsets):
                corner = shard[(0,) * (shard.dim() - 1)][:_SAMPLED] if shard.dim() else shard
                transfer.gather(corner, 0, memoryview(data := bytearray(corner.nbytes)))
                return data.hex()
        return None

    def _stage(self, stage: Any, path: str) -> dict[str, Any]:
        root, model = self._captures[id(stage)].root, plain_model(stage.submod, path)
        if tag_of(root) not in MAPPINGS or not all(type(name) is str for name, _ in pairs_of(root)):
            raise Refusal(f"the state_dict() of stage {stage.stage_index} is no dict of names. Have it be one").at(path)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        self._parameters |= memories_of(each for each in parameters.values() if each.nbytes <= _LARGEST_TOLD)
        self._stages = {(path, name): stage.stage_index for name in parameters} | self._stages
        weights = {name: self._value(node, joined(path, name)) for name, node in pairs_of(root)}
        modules = model.named_modules(remove_duplicate=False)
        matrices = (name for name, parameter in parameters.items() if parameter.dim() > 1)
        return {
            "index": stage.stage_index,
            "of": stage.num_stages,
            "weights": weights,
            "versions": {name: self._value(node, f"{path}: the module {name}") for name, node in _versions_in(root)},
            "samples": {name: self._sample(weights[name]) for name in matrices if name in weights},
            "embeddings": [joined(name, "weight") for name, each in modules if isinstance(each, nn.Embedding)],
        }

    def _optimizer(self, optimizer: Any, path: str) -> dict[str, Any]:
        root = self._captures[id(optimizer)].root
        parts = {key: node for key, node in pairs_of(root) if type(key) is str} if tag_of(root) == "optimizer" else {}
        groups = _groups_in(parts, len(parameters_of(self._state_index.view_of(optimizer))))
        if groups is None or len(parts) < len(pairs_of(root)):
            raise Refusal(
                f"the state of a {type(optimizer).__name__} is not in torch's form, so that of the stages cannot be "
                "joined. If it wraps an optimizer for each stage, put the list of those in the state"
            ).at(path)
        keys = {key for _, members in groups for key in members}
        states, ownerless = dict[Any, Node](), ["dict"]
        for key, node in pairs_of(parts["state"]):
            if type(key) in (int, str) and key in keys:
                states[key] = node
            else:
                ownerless += (key, node)
        names, told = iter(root[1][1:]), []
        for number, (group, members) in enumerate(groups):
            labels = group.get("param_names") or [None] * (len(members) + 1)
            rows = [
                self._row(next(names), states.get(key), label, path)
                for key, label in zip(members, labels[1:], strict=False)
            ]
            settings = group | {key: None for key in ("params", "param_names") if key in group}
            node = ["dict", *chain(*settings.items())]
            told.append({"settings": self._settings(node, f"{path}.param_groups.{number}"), "rows": rows})
        rest = ["dict", *chain(*(pair for pair in parts.items() if pair[0] not in ("state", "param_groups")))]
        return {
            "class": type(bare(optimizer)).__name__,
            "groups": told,
            "rest": self._value(rest, path),
            "ownerless": self._value(ownerless, f"{path}.state"),
        }

    def _row(self, named: Node, state: Node, label: Node, path: str) -> list[Any]:
        if tag_of(named) not in (TRAINABLE, "tuple"):
            raise Refusal(
                "it steps a parameter that is in no module of the state, and only names tell the stages' parameters "
                "apart. Build the optimizer from the stage's module after the split, and register on that all it steps"
            ).at(path)
        stage = self._stages.get((named[1], named[2]), self._last_stage)
        number = self._value(state, f"{path}: the state of {joined(*named[1:])}")
        return [stage, named, label, number, self._sample(number)]

    def _scheduler(self, scheduler: Any, path: str) -> dict[str, Any]:
        owner, root = self._parts.owner_of(scheduler), self._captures[id(scheduler)].root
        if tag_of(root) not in MAPPINGS:
            raise Refusal("its state_dict() is no dict, so that of the stages cannot be joined").at(path)
        (members,) = (part.members for part in self._parts.optimizers if part.path == owner)
        number = [bare(each) for each in members].index(bare(scheduler.optimizer))
        return {"optimizer": owner, "member": number, "state": self._settings(root, path)}


def _groups_in(parts: dict[str, Node], count: int) -> list[tuple[dict[str, Node], list[Any]]] | None:
    """Each with the keys of its parameters. None unless the state is in torch's form."""
    if tag_of(parts.get("state")) not in MAPPINGS or tag_of(parts.get("param_groups")) != "list":
        return None
    groups = []
    for node in parts["param_groups"][1:]:
        items = pairs_of(node) if tag_of(node) in MAPPINGS else []
        group = {key: value for key, value in items if type(key) is str}
        if len(group) < len(items) or tag_of(keys := group.get("params")) not in ("list", "packed"):
            return None
        assert keys is not None
        groups.append((group, keys[1:] if keys[0] == "list" else keys[-1].value.array.tolist()))
    members = [key for _, keys in groups for key in keys]
    return groups if len(members) == count and {int, str}.issuperset(map(type, members)) else None


def _versions_in(root: Node) -> Iterator[tuple[str, Node]]:
    for key, node in pairs_of(root[1]) if root[0] == "OrderedDict" and root[1] else ():
        yield from pairs_of(node) if key == "_metadata" else ()


def _ties_among(leaves: list[Leaf]) -> dict[Leaf, str]:
    """For each that is the same tensor as another, a name that they share. A view of another is stored by itself."""
    users = Counter(leaf.storage for leaf in leaves)
    keys = {leaf: (leaf.storage, view_key(leaf.value)) for leaf in leaves if leaf.storage and users[leaf.storage] > 1}
    counts, names = Counter(keys.values()), dict[Hashable, str]()
    return {leaf: names.setdefault(key, str(len(names))) for leaf, key in keys.items() if counts[key] > 1}


def _as_sharded(tensor: Tensor, buffers: set[Hashable]) -> Sharded:
    if isinstance(tensor, Sharded):
        return tensor
    memory = memory_of(tensor)
    return Sharded(tensor.shape, tensor, [(whole(tensor.shape), tensor)], memory, None if memory in buffers else "")
