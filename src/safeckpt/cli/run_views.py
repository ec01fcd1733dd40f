"""How the results of the commands on a run look to a person."""

import os
from datetime import datetime, timezone
from typing import TYPE_CHECKING

from rich.text import Text

from safeckpt.cli.output import counted, say, show_columns, show_table, styled
from safeckpt.cli.views import COLOURS, MOST_REASONS, within
from safeckpt.runtime.log import size_of
from safeckpt.storage.common.names import HIDDEN_FOLDER

if TYPE_CHECKING:
    from safeckpt.runs.doctor import RunReport
    from safeckpt.runs.listing import CheckpointInfo

_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def show_run(root: str, report: "RunReport", *, thorough: bool) -> None:
    rows = []
    for each in report.checkpoints:
        reasons = [within(each.path, problem) for problem in each.problems[:MOST_REASONS]]
        reasons += [f"And {len(each.problems) - MOST_REASONS} more."] * (len(each.problems) > MOST_REASONS)
        told = [warning for warning in each.warnings if warning.code != "unchecked"]
        why = [*map(styled, reasons), *(styled(within(each.path, warning), "yellow") for warning in told)]
        if thorough and not each.problems and len(told) < len(each.warnings):
            why.append(styled("Some files have no checksums.", "dim"))
        name = os.path.basename(os.path.abspath(each.path))
        name = f"(save of {each.number})" if HIDDEN_FOLDER.match(name) and each.problems else name
        rows.append([styled(name), styled(each.status, COLOURS[each.status]), Text(" ").join(why)])
    show_table(rows, stretchy=[2])
    say()
    for warning in report.warnings:
        say(styled(warning.message, "yellow"))
    _show_quarantined(report.quarantined)
    if not thorough:
        say("Only headers and sizes were read.")
    if report.resume is None:
        valid = [each for each in report.checkpoints if not each.problems]
        if any(each.number is not None for each in valid):
            say("A resume stops at a file that it cannot read. Make that readable, or move its checkpoint away.")
        elif valid:
            say("The names do not say which is the newest, so a resume needs the path of one.")
        else:
            say(f"{root} has no checkpoint to resume from.")
        return
    say("Resume from ", styled(report.resume.path, "bold"))
    if report.steps_lost is not None:
        say(f"{counted(report.steps_lost, 'step')} lost, up to the newest save.")
    elif report.lost:
        say(f"{counted(len(report.lost), 'later save')} lost.")


def _show_quarantined(sizes: dict[str, int]) -> None:
    if sizes:
        say(f"Set aside: {_amount(sizes)}, in {os.path.dirname(next(iter(sizes)))}.")


def _amount(sizes: dict[str, int]) -> str:
    return f"{counted(len(sizes), 'checkpoint')}, {size_of(sum(sizes.values()))}"


def show_list(root: str, found: list["CheckpointInfo"], room: int, quarantined: dict[str, int]) -> None:
    now, names = datetime.now(timezone.utc), list(dict.fromkeys(name for info in found for name in info.metrics))
    rows = [
        [
            os.path.basename(info.path),
            str(info.step),
            "" if info.time is None else _age((now - info.time).total_seconds()),
            size_of(info.nbytes),
            *(f"{info.metrics[name]:.6g}" if name in info.metrics else "" for name in names),
            " ".join(["pinned"] * info.pinned + ["diverged"] * info.diverged),
        ]
        for info in found
    ]
    if found:
        show_columns([["checkpoint", "step", "age", "size", *names, ""], *rows])
        say()
        total = sum(info.nbytes for info in found)
        without_links = f" They share files, without which they would take {size_of(total)}." * (room < total)
        say(f"{counted(len(found), 'checkpoint')}, {size_of(room)}.{without_links}")
    else:
        say(f"{root} holds no checkpoint.")
    _show_quarantined(quarantined)


def _age(seconds: float) -> str:
    unit, length = next(((unit, length) for unit, length in _UNITS if seconds >= 2 * length), ("s", 1))
    return f"{max(0, seconds) // length:.0f} {unit}"


def show_pruning(sizes: dict[str, int], *, is_done: bool) -> None:
    if not sizes:
        say("There is nothing to remove.")
        return
    show_columns([[path, size_of(size), ""] for path, size in sizes.items()])
    say()
    say(f"Removed {_amount(sizes)}." if is_done else f"Would remove {_amount(sizes)}. To do so, pass --yes.")
