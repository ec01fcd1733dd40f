"""Which tensors stay the same from save to save, as the checksums of the files that were written show.

This only decides which tensors go into which file. A file is shared for its content alone, so a wrong guess costs a
write, and never a value.
"""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from safeckpt.commit.incremental import SMALLEST_SHARED

Checksums: TypeAlias = Mapping[str, Mapping[str, bytes]]
"""By tensor, those of each entry that holds a part of it."""

# A smaller share of a file is no reason to make two of it.
_LEAST_SHARE = 0.05
# A new layout is written twice before it is shared.
_COPIES = 2


@dataclass
class History:
    """Of one file of a save's plan, which may have been written as two."""

    files: dict[str, str] = field(default_factory=dict)
    """The checksum of each, at the last save."""
    apart: frozenset[str] = frozenset()
    """The tensors that then had a file of their own."""
    same_files: set[str] | None = None
    """Those that were as at the save before. None until there have been two."""
    _checksums: Checksums = field(default_factory=dict)
    _streaks: dict[str, int] = field(default_factory=dict)
    """For how many saves each tensor has been the same. It is absent until that is known."""

    def note(self, files: dict[str, str], checksums: Checksums, apart: frozenset[str]) -> None:
        if self.files:
            self.same_files = {name for name, checksum in files.items() if self.files.get(name) == checksum}
        if files != self.files:  # two saves with no step between them say nothing about what training changes
            streaks, before = defaultdict(int, self._streaks), self._checksums
            self._streaks = {
                name: (streaks[name] + 1) * (before[name] == parts)
                for name, parts in checksums.items()
                if name in before and before[name].keys() == parts.keys()  # or it has been resharded
            }
        self.files, self._checksums, self.apart = files, checksums, apart

    def seems_unchanged(self, name: str, *, is_frozen: bool) -> bool:
        return is_frozen if self.same_files is None else name in self.same_files

    def to_keep_apart(self, sizes: Mapping[str, int], frozen: Container[str], total: int) -> frozenset[str]:
        """Of the tensors in `sizes`, in a file of `total` bytes. Being `frozen` counts only until more is known."""
        streaks = self._streaks
        if self.apart:
            chosen = {name for name in sizes if name in self.apart and streaks.get(name) != 0}
        else:
            chosen = {name for name in sizes if streaks.get(name, name in frozen)}
        # Others join once writing them again and again has cost as much as a new layout will.
        waiting = [name for name in sizes if name not in chosen and streaks.get(name)]
        if sum(sizes[name] * streaks[name] for name in waiting) >= _COPIES * sum(sizes[name] for name in chosen):
            chosen.update(waiting)
        is_worth_it = sum(sizes[name] for name in chosen) >= max(SMALLEST_SHARED, _LEAST_SHARE * total)
        return frozenset(chosen if is_worth_it else ())
