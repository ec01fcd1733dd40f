"""Parsing a pickle into inert records. Nothing that it names is imported or called. No torch."""

import math
import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

from safeckpt.format.limits import MAX_EXPANDED_ELEMENTS, MAX_NESTING, REPEATS_ALLOWED, REPEATS_PER_BYTE

_LITERALS = {
    *("NONE", "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "STRING"),
    *("BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINBYTES"),
    *("SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set, "EMPTY_TUPLE": tuple}
_SHORT_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
# Protocol 2 spells these as Python 2 did.
_RENAMED = {"builtins.xrange": "builtins.range", "builtins.unicode": "builtins.str", "builtins.long": "builtins.int"}


class TooLarge(ValueError):
    """A few bytes stand for more than could ever be read."""


@dataclass(frozen=True, slots=True)
class Global:
    name: str


@dataclass(eq=False, slots=True, repr=False)
class Persistent:
    """In a torch.save file, a storage."""

    id: Any


@dataclass(eq=False, slots=True, repr=False)
class Record:
    """An object, as the pickle would have it made."""

    name: str
    arguments: tuple[Any, ...]
    is_called: bool
    """As opposed to made with `__new__` alone."""
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)

    @property
    def class_name(self) -> str:
        """Without the module, which changes from release to release."""
        return self.name.rpartition(".")[2]


class Parsed:
    """The next pickle in a file. Raises ValueError, TypeError or LookupError where that is malformed."""

    def __init__(self, file: IO[bytes]) -> None:
        self.protocol = 0
        self.names: set[str] = set()
        self.persistent: list[Persistent] = []
        self._stack: list[Any] = []
        self._below: list[list[Any]] = []
        # By id, for each tuple and call: its size and its depth with all that it shares spelt out, and itself.
        self._extents: dict[int, tuple[int, int, object]] = {}
        self._repeats = self._expanded = 0
        self._run(file)
        self.value = self._stack.pop()
        self._extents.clear()

    def _run(self, file: IO[bytes]) -> None:
        memo: dict[int, Any] = {}
        start = file.tell()
        for opcode, argument, position in pickletools.genops(file):
            name, stack = opcode.name, self._stack
            if name in _LITERALS:
                stack.append(argument)
            elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET", "GET", "DUP"):
                stack.append(stack[-1] if argument is None else memo[argument])
                self._repeats += self._extents.get(id(stack[-1]), (0,))[0]
                if self._repeats > REPEATS_ALLOWED + REPEATS_PER_BYTE * ((position or 0) - start):
                    raise TooLarge("its tuples share their items so often that they cannot be spelt out")
            elif name == "MARK":
                self._below.append(stack)
                self._stack = []
            elif name in _SHORT_TUPLES:
                items = tuple(reversed([stack.pop() for _ in range(_SHORT_TUPLES[name])]))
                stack.append(self._measured(items, items))
            elif name in _EMPTY:
                stack.append(_EMPTY[name]())
            elif name == "PROTO":
                self.protocol = argument  # type: ignore[assignment]
            elif name not in ("FRAME", "STOP"):
                self._build(name, argument)

    def _marked(self) -> list[Any]:
        items, self._stack = self._stack, self._below.pop()
        return items

    def _build(self, opcode: str, argument: Any) -> None:
        pop = self._stack.pop
        made: Any
        match opcode:
            case "NEWTRUE" | "NEWFALSE":
                made = opcode == "NEWTRUE"
            case "TUPLE" | "FROZENSET":
                items = self._marked()
                made = self._measured(tuple(items) if opcode == "TUPLE" else frozenset(items), items)
            case "GLOBAL":
                made = self._global(*argument.split(" "))
            case "STACK_GLOBAL":
                name, module = pop(), pop()
                made = self._global(module, name)
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                keywords = pop() if opcode == "NEWOBJ_EX" else None
                arguments, callee = pop(), pop()
                made = self._record(None if keywords else callee, arguments, opcode == "REDUCE")
            case "OBJ":  # an old-style class of Python 2
                callee, *items = self._marked()
                made = self._record(callee, tuple(items), False)
            case "BINPERSID":
                self.persistent.append(made := Persistent(pop()))
            case "BUILD":
                state, made = pop(), pop()
                if type(made) is not Record:
                    raise ValueError("state is given to something that is no object")
                made.state = state
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = [pop()] if opcode == "APPEND" else self._marked()
                made = self._stack.pop()
                held = made.items if type(made) is Record else made
                set.update(held, items) if type(held) is set else list.extend(held, items)
            case "SETITEM" | "SETITEMS":
                items = [pop(), pop()][::-1] if opcode == "SETITEM" else self._marked()
                made, pairs = self._stack.pop(), zip(items[::2], items[1::2], strict=True)
                made.pairs.extend(pairs) if type(made) is Record else dict.update(made, pairs)
            case "POP" | "POP_MARK":
                pop() if opcode == "POP" and self._stack else self._marked()
                return
            case _:
                raise ValueError(f"it has the instruction {opcode}")
        self._stack.append(made)

    def _global(self, module: object, name: object) -> Global:
        if type(module) is not str or type(name) is not str:
            raise ValueError("a name is not a string")
        whole = f"{'builtins' if module == '__builtin__' else module}.{name}"
        self.names.add(whole := _RENAMED.get(whole, whole))
        return Global(whole)

    def _record(self, callee: object, arguments: Any, is_called: bool) -> Record:
        if type(arguments) is not tuple:
            raise ValueError("the arguments of a call are not a tuple")
        record = Record(callee.name if type(callee) is Global else "a computed class", arguments, is_called)
        is_subclass = record.class_name == "_rebuild_from_type_v2" and len(arguments) > 2
        self._expanded += _elements_from_nothing(record.name, arguments[2] if is_subclass else arguments)
        if self._expanded > MAX_EXPANDED_ELEMENTS:
            raise TooLarge(f"its tensors or ranges are expanded by more than {MAX_EXPANDED_ELEMENTS:,} elements")
        # A call such as tuple([...]) makes its result of a list's items.
        parts = [part for each in arguments for part in (each if type(each) is list else [each])]
        self._measured(record, parts)
        return record

    def _measured(self, value: Any, parts: Any) -> Any:
        size, depth = 1 + len(parts), 1
        for part in parts:
            if (extent := self._extents.get(id(part))) is not None:
                size, depth = size + extent[0], max(depth, extent[1] + 1)
        if depth > 2 * MAX_NESTING:  # hashing such a tuple overflows the interpreter's own stack
            raise TooLarge(f"it is nested more than {MAX_NESTING} levels deep")
        self._extents[id(value)] = size, depth, value
        return value


def _elements_from_nothing(name: str, arguments: Any) -> int:
    """How many more elements a call makes than the file has for it."""
    match arguments:
        case (Persistent(id=(_, _, _, _, int(held), *_)), int(), tuple(shape), *_):
            return max(0, math.prod(size for size in shape[:100] if type(size) is int) - max(0, held))
        case (int(count),) if name in ("builtins.bytes", "builtins.bytearray"):
            return max(0, count)
        case (Record(name="builtins.range", arguments=bounds), *_) if name.startswith(("builtins.", "collections.")):
            return 64 * sum(abs(each) for each in bounds if type(each) is int)  # an int is an object
    return 0
