"""The check after a restore: whether the target now has what was saved."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice, repeat
from typing import Any

import numpy as np
from torch import Tensor

from safeckpt.core import containers, loader_code
from safeckpt.core.comparison import LIVE, Branch, Digest, leaves_of, picture, places_of, same, writes_to
from safeckpt.core.containers import child_path
from safeckpt.core.kinds.torch_values import name_of
from safeckpt.core.tensors import casts, transfer
from safeckpt.core.tensors.sharded import Sharded
from safeckpt.errors import MismatchError, some_of
from safeckpt.runtime.log import logger
from safeckpt.runtime.switches import WAY_ON, only_warns

PARTLY_WRITTEN = "The target is partly written: load a valid checkpoint into it before using it."

MOST_LISTED = 20
# Keys with these words describe the code or the process that saved, and are not meant to come back.
_OF_THE_WRITER = re.compile(r"(^|_)(version|time|timestamp|date|at|pid|host|hostname|rank|world_size)$|^version_", re.I)
_ABSENT = object()


@dataclass
class Findings:
    """Each by its path."""

    lost: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Whole sentences."""

    def overflow(self, path: str, dtype: Any) -> None:
        self.problems.append(f"{path!r} has values that do not fit {name_of(dtype)}. Give the target a wider dtype.")

    def errors(self) -> list[str]:
        lost = (
            f"{some_of(self.lost, MOST_LISTED)} did not arrive: the target still has what it had before. Have its "
            "load_state_dict restore all that its state_dict returns."
        )
        return [*[lost] * bool(self.lost), *islice(dict.fromkeys(self.problems), MOST_LISTED)]

    def report(self, name: str) -> None:
        if errors := self.errors():
            text = "\n  ".join([f"{name} was not restored in full.", *errors])
            if not only_warns():
                raise MismatchError(f"{text}\n  {PARTLY_WRITTEN} {WAY_ON}.")
            logger.warning("%s", text)
        if self.changed:
            logger.warning(
                "%s: the target's own loading code has left other values than the saved ones in %s.",
                name,
                some_of(self.changed),
            )


class Handover:
    """A state that the target's own code is to load. Make it before anything is written."""

    def __init__(
        self, owner: object, capture: Callable[[], Any], path: str, old: Any = _ABSENT, *, strict: bool = True
    ) -> None:
        """`capture` gives the state as a save would get it. Without the `old` one, no value can count as kept.

        Unless `strict`, a plain value that did not arrive only gets a warning.
        """
        self._strict = strict
        self._owner, self._capture, self._path = owner, capture, path
        self._old = old if old is _ABSENT else picture(old, digests=True)
        held = [] if old is _ABSENT else containers.nearest_to(self._owner)
        self._scalars = _scalars(held)
        self._tensors = [each for each in held if isinstance(each, (Tensor, np.ndarray))]

    def expect(self, saved: Any, *, were_live: Collection[int] = ()) -> None:
        """Before the target's code gets `saved`, which it may take apart."""
        self._saved = picture(saved, live=were_live)

    def excuse(self, keys: Iterable[Any]) -> None:
        """These keys of the saved state are known not to be taken."""
        for key in keys:
            self._saved.items.pop(key, None)

    def check(self, findings: Findings) -> None:
        self.compare(self._capture(), findings)

    def compare(self, state: Any, findings: Findings) -> None:
        self._new = picture(state)
        self._findings = findings
        self._stale: list[tuple[str, Any, Any]] = []
        self._has_adapted = self._has_taken_any = False
        self._compare(self._path, self._saved, self._new, self._old)
        if self._stale:
            self._judge()

    def _compare(self, path: str, saved: Any, new: Any, old: Any) -> None:
        if saved is LIVE:
            if new is not LIVE:
                self._findings.problems.append(
                    f"{path!r} was a live object when it was saved, and the target has none there to load it into. "
                    "Create it before loading, or have its owner's state_dict give its state in its place."
                )
        elif isinstance(saved, Branch) and isinstance(new, Branch) and _line_up(saved, new):
            for position, (key, item) in enumerate(saved.items.items()):
                found = new.items.get(key, _ABSENT)
                before = old.items.get(key, _ABSENT) if isinstance(old, Branch) else _ABSENT
                if found is item:
                    self._note_arrival(before, found)
                    continue
                inner = child_path(path, key, position)
                if found is not _ABSENT:
                    self._compare(inner, item, found, before)
                elif isinstance(item, Branch) and not item.items:
                    continue
                elif before is _ABSENT and (not new.items or type(key) is not str):
                    self._stale.append((inner, item, _ABSENT))
                else:  # a name that another version of the class had
                    self._change(inner)
        # What has been written to is not as it was, so a sample is enough: at worst it misses a warning.
        elif same(saved, new, sampled=(was_written := _was_written(old, new))):
            self._note_arrival(old, new)
            if isinstance(saved, Tensor) and isinstance(new, Tensor) and _overflows(saved, new, old):
                self._findings.overflow(path, new.dtype)
        elif _is_nothing(saved) and _is_nothing(new):  # as LambdaLR has it for a function, and for a partial
            return
        elif old is not _ABSENT and same(old, new) and not was_written:
            self._stale.append((path, saved, new))
        else:
            self._change(path)

    def _note_arrival(self, old: Any, new: Any) -> None:
        self._has_taken_any = self._has_taken_any or (old is not _ABSENT and not same(old, new))

    def _change(self, path: str) -> None:
        self._has_adapted = True
        self._findings.changed.append(path)

    def _judge(self) -> None:
        """A loader may put a value by until its next use, as samplers do, or act on it and keep its own."""
        held, known = containers.nearest_to(self._owner), set(map(id, self._tensors))
        gained = [picture(each) for each in held if isinstance(each, (Tensor, np.ndarray)) and id(each) not in known]
        reported = [each for each in leaves_of(self._new) if isinstance(each, (Tensor, Digest))]
        put_by = (_scalars(held) - self._scalars) - (_scalars(leaves_of(self._new)) - _scalars(leaves_of(self._old)))

        def is_put_by(value: Any) -> bool:
            if not isinstance(value, (Tensor, Digest)):
                return not value or value in put_by
            return sum(same(value, each) for each in gained) > sum(same(value, each) for each in reported)

        def is_new(value: Any) -> bool:
            return isinstance(value, Tensor) and any(
                isinstance(each, Tensor) and places_of(each) == places_of(value) for each in gained
            )

        read = loader_code.keys_read_by(held)
        for path, saved, new in self._stale:
            leaves, keys = list(leaves_of(saved)), path.removeprefix(self._path).split(".")
            arrays = [each for each in leaves if isinstance(each, (Tensor, Digest))]
            is_read = not read.isdisjoint(keys)
            if all(map(is_put_by, arrays or leaves)) and (arrays or put_by):
                # A loader that takes some values at once, and keeps the whole dict, may have forgotten the rest.
                self._findings.changed += [path] * (self._has_taken_any and not is_read)
                continue
            if arrays:
                is_meant = is_new(new) or (is_read and all(math.prod(each.shape) == 1 for each in arrays))
            else:
                is_label = all(type(each) is str for each in leaves) or _OF_THE_WRITER.search(keys[-1]) is not None
                is_meant = is_read or is_label or bool(put_by) or self._has_adapted or not self._strict
            (self._findings.changed if is_meant else self._findings.lost).append(path or "the state")


def _is_nothing(value: Any) -> bool:
    return value is None or (isinstance(value, Branch) and not value.items)


def _line_up(saved: Branch, new: Branch) -> bool:
    return saved.is_mapping == new.is_mapping and (saved.is_mapping or len(saved.items) == len(new.items))


def _scalars(values: Any) -> Counter[Any]:
    return Counter(each for each in values if type(each) in containers.SCALARS and each)


def _was_written(old: Any, new: Any) -> bool:
    """Equal values do not say: a hook that rescales gives the same ones each time that one checkpoint is loaded."""
    is_same_tensor = isinstance(old, Digest) and isinstance(new, Tensor) and old.places == places_of(new)
    return is_same_tensor and writes_to(new) != old.writes


def _overflows(saved: Tensor, new: Tensor, old: Any) -> bool:
    if isinstance(saved, Sharded) or not casts.may_overflow(saved.dtype, new.dtype):
        return False
    had = transfer.blocks_of(new) if type(new) is not Sharded and same(old, new) else repeat(None)
    return any(
        casts.overflows(block, new.dtype, own) for block, own in zip(transfer.blocks_of(saved), had, strict=False)
    )
