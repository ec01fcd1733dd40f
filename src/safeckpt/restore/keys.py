"""Matching saved keys to a target's across wrapper prefixes, and explaining those that do not match."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from safeckpt.errors import some_of
from safeckpt.format.keys import WRAPPER_NAMES
from safeckpt.format.structure import joined, parents

_WRAPPER_NAMES = WRAPPER_NAMES | {"module"}
_MOST_NESTED_WRAPPERS = 4
_KEYS_FOR_HINTS = 200


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)


def _stripped(key: str, depth: int) -> str:
    parts = [part for part in key.split(".") if part not in WRAPPER_NAMES]
    return ".".join(parts[depth:] if parts[:depth] == ["module"] * depth else parts)


def _unambiguous(keys: Collection[str]) -> dict[str, str]:
    """Each key by its bare form, unless a real child called `module` gives two keys the same one."""
    counts = Counter(map(_bare, keys))
    return {bare: key for key in keys if counts[bare := _bare(key)] == 1}


class KeyMatch:
    """What each saved key is called in the target."""

    def __init__(self, saved: Collection[str], expected: Collection[str], last_resort: Callable[[str], str]) -> None:
        self._depth = 0
        if all(key in expected for key in saved):
            self.names = {key: key for key in saved}
            return
        self._depth = max(range(_MOST_NESTED_WRAPPERS), key=lambda depth: self._fit(saved, expected, depth))
        by_bare = _unambiguous(expected)
        self.names = {key: _stripped(key, self._depth) for key in saved}
        if len(set(self.names.values())) < len(self.names):
            self.names = {key: key for key in saved}
        taken = set(self.names.values())
        for key, name in self.names.items():
            if name not in expected:
                guess = by_bare.get(_bare(key)) or last_resort(_bare(key))
                if guess in expected and guess not in taken:
                    taken.add(guess)
                    self.names[key] = guess

    @staticmethod
    def _fit(saved: Collection[str], expected: Collection[str], depth: int) -> tuple[int, bool]:
        prefix = "module." * depth
        leads_all = all(_stripped(key, 0).startswith(prefix) for key in saved)
        return sum(_stripped(key, depth) in expected for key in saved), leads_all and depth > 0

    def versions(self, saved: Mapping[str, Any], modules: Collection[str]) -> dict[str, Any]:
        """Module versions under the target's names. A wrapper's child comes after it, and so wins."""
        by_bare = _unambiguous(modules)
        return {by_bare.get(_bare(key), _stripped(key, self._depth)): version for key, version in saved.items()}


def other_parametrization(missing: Sequence[str], unexpected: Sequence[str]) -> str | None:
    """Where one side computes a weight from several tensors, none of which is that weight."""
    for side, plain, parts in (("checkpoint", missing, unexpected), ("target", unexpected, missing)):
        for weight in plain[:_KEYS_FOR_HINTS]:
            module, _, name = weight.rpartition(".")
            starts = (f"{weight}_", joined(module, f"parametrizations.{name}."))
            found = [key for key in parts if key.startswith(starts)]
            if len(found) > 1 or any(key.startswith(starts[1]) for key in found):
                return (
                    f"Likely cause: the {side} computes {weight!r} from {some_of(found)}, as pruning, weight_norm and "
                    "other parametrizations do. Prune or parametrize the target as the saved model was, load it, and "
                    "then add or remove that."
                )
    return None


def likely_cause(missing: Sequence[str], unexpected: Sequence[str], entry: str) -> str | None:
    """`entry` is the path of the saved keys within the checkpoint."""
    if prefix := common_prefix(unexpected, missing):
        inner = f"{entry}.{prefix}" if entry else prefix
        return f"Likely cause: the checkpoint's keys have the prefix {prefix + '.'!r}. Pass entry={inner!r}."
    if prefix := common_prefix(missing, unexpected):
        return f"Likely cause: the target's keys have the prefix {prefix + '.'!r}. Load into its {prefix!r}."
    renamings: Counter[tuple[str, str]] = Counter()
    for old in (key.split(".") for key in unexpected[:_KEYS_FOR_HINTS]):
        for new in (key.split(".") for key in missing[:_KEYS_FOR_HINTS]):
            changed = [pair for pair in zip(old, new, strict=False) if pair[0] != pair[1]]
            if len(old) == len(new) and len(changed) == 1:
                renamings[changed[0]] += 1
    if not renamings:
        return None
    (before, after), _ = renamings.most_common(1)[0]
    # What is left over beside a renamed tensor may be its mask or its scale, without which it is wrong.
    parts = [key.rpartition(".") for key in unexpected]
    modules = {module for module, _, name in parts if name == before}
    if any(module in modules and name != before and name.startswith(after) for module, _, name in parts):
        return None
    return f"Likely cause: {before!r} was renamed to {after!r}. Rename it in a load_state_dict pre-hook."


def common_prefix(longer: Sequence[str], shorter: Sequence[str]) -> str | None:
    """The prefix that turns most of `shorter` into keys of `longer`."""
    wanted = set(shorter)
    counts = Counter(parent for key in longer for parent in parents(key) if key[len(parent) + 1 :] in wanted)
    prefix, count = counts.most_common(1)[0] if counts else (None, 0)
    return prefix if 2 * count >= min(len(longer), len(shorter)) else None
