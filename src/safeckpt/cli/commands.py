"""The commands that look at a checkpoint, and the group of all. Each returns its exit status."""

import dataclasses
import os
from typing import Any

import click

import safeckpt
from safeckpt.api.verifying import problems_in, report_of
from safeckpt.cli import launching, run_commands, views, writing_commands
from safeckpt.cli.options import COULD_NOT_RUN, DAMAGED, OK, examples, usual_options
from safeckpt.cli.output import say, show_json, styled, working
from safeckpt.errors import CheckpointError
from safeckpt.format.keys import is_secret

_HIDDEN = "<hidden>"


def message_of(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{os.fsdecode(error.filename)}: {error.strerror}."
    return str(error).replace("\n  ", " ") or type(error).__name__


@click.group(
    commands=[launching.run, *run_commands.ALL, *writing_commands.ALL],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples("safeckpt doctor runs/a", "safeckpt convert last.ckpt weights/ --entry state_dict"),
)
@click.version_option(safeckpt.__version__, message="safeckpt %(version)s")
def commands() -> None:
    """Run a training script with safeckpt, or look at, check and convert PyTorch checkpoints, whoever wrote them.

    The exit status is 0 for valid or equal, 1 for damaged or different, and 2 if the command could not run.
    """


@commands.command(
    epilog=examples("safeckpt inspect runs/a/checkpoint-500", "safeckpt inspect last.ckpt --entry state_dict")
)
@click.argument("path")
@click.option("--entry", metavar="NAME", help="Show only this part, by its dotted path.")
@click.option("--all", "everything", is_flag=True, help="List every tensor and value, with nothing folded.")
@usual_options
def inspect(path: str, entry: str | None, everything: bool, as_json: bool) -> int:
    """Show what a checkpoint holds."""
    summary = safeckpt.inspect(path, entry=entry)
    for values in (summary.values, summary.metadata):  # this output ends up in bug reports
        values.update({key: _HIDDEN for key, value in values.items() if is_secret(key or entry or "", value)})
    if as_json:
        show_json({"path": path, **vars(summary), "tensors": {k: vars(info) for k, info in summary.tensors.items()}})
    else:
        views.show_summary(path, summary, everything=everything)
    return OK


@commands.command(epilog=examples("safeckpt verify runs/a/checkpoint-*"))
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@usual_options
def verify(paths: list[str], as_json: bool) -> int:
    """Check every byte, and name each damaged file and tensor."""
    results: list[dict[str, Any]] = []
    status = OK
    for path in paths:
        try:
            with working("Checking"):
                report = report_of(found := problems_in(path, progress=False))
        except (CheckpointError, OSError, ValueError) as error:  # the other paths are still checked
            say(styled("error: ", "red"), message_of(error), stderr=True)
            results.append({"path": path, "ok": False, "error": message_of(error)})
            status = COULD_NOT_RUN
            continue
        status = max(status, OK if report.ok else DAMAGED)
        results.append({"path": path, "ok": report.ok, **vars(report)})
        if not as_json:
            views.show_verified(path, found)
    if as_json:
        show_json({"ok": status == OK, "results": results})
    return status


@commands.command(
    epilog=examples("safeckpt diff a.safetensors b.pt", "safeckpt diff runs/a/checkpoint-500 weights/ --entry model")
)
@click.argument("a")
@click.argument("b")
@click.option("--entry", metavar="NAME", help="Compare only this part, or all of a checkpoint that lacks it.")
@click.option("--all", "everything", is_flag=True, help="List every difference, and not only the first ten of a kind.")
@usual_options
def diff(a: str, b: str, entry: str | None, everything: bool, as_json: bool) -> int:
    """Compare two checkpoints' keys, shapes, dtypes and values."""
    with working("Comparing"):
        report = safeckpt.diff(a, b, entry=entry, progress=False)
    for key, difference in report.changed.items():
        if is_secret(key, difference.description):
            report.changed[key] = dataclasses.replace(difference, description=_HIDDEN)
    if as_json:
        show_json({"equal": report.equal, **dataclasses.asdict(report)})
    else:
        views.show_differences(a, b, report, everything=everything)
    return OK if report.equal else DAMAGED
