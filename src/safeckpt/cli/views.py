"""How the results of the commands on one checkpoint look to a person."""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.text import Text

from safeckpt.api.inspecting import Summary, TensorInfo
from safeckpt.cli import outline
from safeckpt.cli.output import console, counted, say, show_table, styled
from safeckpt.errors import Problem
from safeckpt.runtime.log import size_of

if TYPE_CHECKING:
    from safeckpt.conversion.differences import DiffReport

_ROWS_THROUGH_A_PIPE = 60
_FEWEST_ROWS = 16
_LINES_AROUND_THE_ROWS = 7
_LONGEST_VALUE = 60
_MOST_LISTED = 10
MOST_REASONS = 3
COLOURS = {"valid": "green", "damaged": "red", "incomplete": "yellow"}


def show_summary(path: str, summary: Summary, *, everything: bool) -> None:
    stored = [info for info in summary.tensors.values() if info.tied_to is None]
    facts = [summary.format, counted(len(summary.files), "file"), size_of(sum(summary.files.values()))]
    say(styled(path, "bold"))
    say(
        ", ".join(
            [*facts, counted(len(summary.tensors), "tensor"), "checksums" if summary.checksummed else "no checksums"]
        )
    )
    run = [f"step {summary.step}"] * (summary.step is not None) + [f"{summary.ranks} ranks"] * (
        (summary.ranks or 1) > 1
    )
    if run := run + [f"{name} {value:.6g}" for name, value in summary.metrics.items()]:
        say(", ".join(run))
    devices = sorted({info.device for info in stored})
    if devices:
        say(f"saved from {', '.join(devices)}")
    noted = [
        (k, v) for k, v in summary.metadata.items() if (k, v) not in (("format", "pt"), ("step", str(summary.step)))
    ]
    for key, value in noted if everything else noted[:MOST_REASONS]:
        say(styled(f"{key if everything else _cut(key)}: ", "dim"), value if everything else _cut(value))
    if everything:
        paths = {**summary.tensors, **summary.values}
        rows = [outline.Row(0, name, outline.Branch("", [leaf]), is_open=False) for name, leaf in paths.items()]
    else:
        most = console().height - _LINES_AROUND_THE_ROWS if sys.stdout.isatty() else _ROWS_THROUGH_A_PIPE
        rows = outline.rows_of(outline.tree_of(summary), max(most, _FEWEST_ROWS))
    say()
    show_table([_cells(row, len(devices) > 1) for row in rows], right=[2], stretchy=[0, 1])
    if len(noted) > MOST_REASONS or any(row.branch.children and not row.is_open for row in rows):
        say(styled("--entry NAME opens a branch, and --all lists everything.", "dim"))


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _cells(row: outline.Row, with_devices: bool) -> list[Text]:
    branch = row.branch
    label = styled("  " * row.depth + row.label, "bold" if branch.children else "")
    size = styled(size_of(branch.nbytes) if branch.nbytes else "", "dim" if row.is_open else "")
    leaves = branch.leaves if row.is_open else branch.below
    return [label, styled(_described(leaves, with_devices, is_closed=bool(branch.children) and not row.is_open)), size]


def _described(leaves: Sequence[Any], with_devices: bool, *, is_closed: bool) -> str:
    tensors = [leaf for leaf in leaves if isinstance(leaf, TensorInfo)]
    values = [_value(leaf) for leaf in leaves if not isinstance(leaf, TensorInfo)]
    parts = []
    if tensors:
        dtypes, shapes = sorted({t.dtype or t.kind for t in tensors}), {t.shape for t in tensors}
        if is_closed or len(shapes) > 1:
            parts.append(f"{'/'.join(dtypes)}, {counted(len(tensors), 'tensor')}")
        else:
            shape = "" if tensors[0].shape is None else f" {list(tensors[0].shape)}"
            parts.append(f"{'/'.join(dtypes)}{shape}{f' x{len(tensors)}' * (len(tensors) > 1)}")
        if with_devices:
            parts.append(f"on {'/'.join(sorted({t.device for t in tensors}))}")
        if tied := [t for t in tensors if t.tied_to is not None]:
            how = "view of" if tied[0].kind == "view" else "tied to"
            parts.append(f"{how} {tied[0].tied_to}" if len(tensors) == 1 else f"{len(tied)} tied")
    if values:
        distinct = list(dict.fromkeys(values))
        is_few = not is_closed and (len(distinct) == 1 or len(values) <= MOST_REASONS)
        parts.append(", ".join(distinct) if is_few else counted(len(values), "value"))
    return ", ".join(parts)


def _value(value: Any) -> str:
    if isinstance(value, int) and value.bit_length() > 64:
        return _cut(hex(value))
    return _cut(value if isinstance(value, str) and value.startswith("<") else repr(value))


def show_verified(path: str, found: list[Problem]) -> None:
    status = "valid" if all(problem.is_warning for problem in found) else "damaged"
    remark = ", as far as it can be checked" * (status == "valid" and bool(found))
    say(f"{path}: ", styled(status, COLOURS[status]), remark)
    for problem in sorted(found, key=lambda problem: (problem.is_warning, problem.message)):
        say("  ", styled(within(path, problem), "dim" if problem.is_warning else ""))


def within(folder: str, problem: Problem) -> str:
    """Without the part of its path that the line has said already."""
    bare, path = folder.rstrip(os.sep), problem.path or folder
    return problem.reason if path in (folder, bare) else f"{path.removeprefix(bare + os.sep)}: {problem.reason}"


def show_differences(a: str, b: str, report: "DiffReport", *, everything: bool) -> None:
    from safeckpt.conversion.differences import ElementsDiffer  # which imports torch

    if report.equal:
        say(styled("equal", "green"))
        return
    by_size = sorted(report.changed.items(), key=lambda item: -(item[1].largest or 0))
    sections = {
        f"only in {a}": [(path, "") for path in report.only_in_a],
        f"only in {b}": [(path, "") for path in report.only_in_b],
        "in shape, dtype or plain value": [
            (p, d.description + f", by up to {d.largest or 0:.3g}" * bool(d.largest))
            for p, d in by_size
            if not isinstance(d, ElementsDiffer)
        ],
        "in the values of tensors, largest first": [
            (p, f"{d.largest:.3g}") for p, d in by_size if isinstance(d, ElementsDiffer)
        ],
    }
    for title, items in ((title, items) for title, items in sections.items() if items):
        verb = "" if title.startswith("only") else f"differ{'s' * (len(items) == 1)} "
        say(styled(f"{len(items):,} {verb}{title}", "bold"))
        listed = items if everything else items[:_MOST_LISTED]
        show_table([[styled(f"  {path}"), styled(what)] for path, what in listed], stretchy=[0, 1])
        if len(listed) < len(items):
            say(styled(f"  and {len(items) - len(listed):,} more, which --all lists", "dim"))
