"""The commands on a run's folder. Each returns its exit status."""

import os
import sys
from typing import Any

import click

from safeckpt.cli import run_views
from safeckpt.cli.options import DAMAGED, OK, examples, usual_options
from safeckpt.cli.output import say, show_json, working, write_raw
from safeckpt.errors import Problem
from safeckpt.storage import fs

_STATUS_IN_JSON = {"valid": "sound"}  # which scripts read


@click.command(epilog=examples("safeckpt doctor runs/a"))
@click.argument("run_dir")
@click.option("--quick", is_flag=True, help="Read only headers and sizes. This misses flipped bits.")
@usual_options
def doctor(run_dir: str, quick: bool, as_json: bool) -> int:
    """Check a run's checkpoints, and say where to resume from.

    The run may be safeckpt's, or a plain Trainer's or Accelerate's. Nothing is changed.
    """
    from safeckpt.runs.doctor import check_run

    with working("Checking"):
        report = check_run(_existing_folder(run_dir), thorough=not quick)
    if as_json:
        show_json(
            {
                "checkpoints": [
                    {
                        "path": each.path,
                        "number": each.number,
                        "status": _STATUS_IN_JSON.get(each.status, each.status),
                        "faults": _as_json(each.problems),
                        "warnings": _as_json(each.warnings),
                    }
                    for each in report.checkpoints
                ],
                "warnings": _as_json(report.warnings),
                "resume_from": report.resume and report.resume.path,
                "steps_lost": report.steps_lost,
                "saves_lost": len(report.lost),
                "set_aside": _totalled(report.quarantined),
            }
        )
    else:
        run_views.show_run(run_dir, report, thorough=not quick)
    return DAMAGED if any(each.problems for each in report.checkpoints) else OK


def _as_json(problems: list[Problem]) -> list[dict[str, str]]:
    return [{"code": problem.code, "message": problem.message} for problem in problems]


@click.command(epilog=examples('last=$(safeckpt latest runs/a) && python train.py --resume "$last"'))
@click.argument("run_dir")
@usual_options
def latest(run_dir: str, as_json: bool) -> int:
    """Print the path of a run's newest valid checkpoint.

    If the folder holds none yet, it prints nothing and the status is 0. If none of them is valid, the status is 1.
    """
    from safeckpt.api.latest import newest_valid
    from safeckpt.runs.strays import refuse_unordered, warn_of_strays

    with working("Checking"):
        path = newest_valid(_existing_folder(run_dir), progress=False)
    if path is None:
        refuse_unordered(run_dir)
        warn_of_strays(run_dir)
    if as_json:
        show_json({"path": path})
    elif path is None:
        say(f"{run_dir} holds no checkpoint.", stderr=True)
    elif sys.stdout.isatty():
        say(path)
    else:
        write_raw(os.fsencode(path) + b"\n")
    return OK


def _existing_folder(path: str) -> str:
    """A misspelt name must not pass for a run that has yet to save."""
    (fs.listdir if fs.is_local(path) else fs.exists)(path)  # in a store, a folder exists only once it holds something
    return path


@click.command("list", epilog=examples("safeckpt list runs/a"))
@click.argument("run_dir")
@usual_options
def list_checkpoints(run_dir: str, as_json: bool) -> int:
    """Show each checkpoint's step, age, size and metrics, oldest first.

    No tensor data is read, so damage does not show. For that, use doctor.
    """
    from safeckpt.runs.discovery import run_in
    from safeckpt.runs.listing import list_with_room
    from safeckpt.runs.room import freed_by_removing
    from safeckpt.runs.strays import refuse_unordered

    run = run_in(_existing_folder(run_dir))
    (found, room), quarantined = list_with_room(run), freed_by_removing(run.quarantined())
    if not found:
        refuse_unordered(run_dir)
    if as_json:
        listed = [vars(info) | {"time": info.time and info.time.isoformat()} for info in found]
        show_json({"checkpoints": listed, "nbytes": room, "set_aside": _totalled(quarantined)})
    else:
        run_views.show_list(run_dir, found, room, quarantined)
    return OK


def _totalled(sizes: dict[str, int]) -> dict[str, Any]:
    return {"paths": list(sizes), "nbytes": sum(sizes.values())}


@click.command(epilog=examples("safeckpt pin runs/a/checkpoint-500"))
@click.argument("path", metavar="CHECKPOINT")
@usual_options
def pin(path: str, as_json: bool) -> int:
    """Keep a checkpoint from retention and from prune, also while its run is live."""
    from safeckpt.runs import pins

    pins.pin(path)
    show_json({"path": path, "pinned": True}) if as_json else say(f"Pinned {path}.")
    return OK


@click.command(epilog=examples("safeckpt unpin runs/a/checkpoint-500"))
@click.argument("path", metavar="CHECKPOINT")
@usual_options
def unpin(path: str, as_json: bool) -> int:
    """Let retention remove a pinned checkpoint again."""
    from safeckpt.runs import pins

    said = f"Unpinned {path}." if pins.unpin(path) else f"{path} was not pinned."
    show_json({"path": path, "pinned": False}) if as_json else say(said)
    return OK


@click.command(epilog=examples("safeckpt prune runs/a --keep-last 3", "safeckpt prune runs/a --set-aside --yes"))
@click.argument("run_dir")
@click.option("--keep-last", type=click.IntRange(1), metavar="N", help="Keep the newest N, beside the pinned ones.")
@click.option("--keep-every", type=click.IntRange(1), metavar="N", help="Keep each step that is a multiple of N.")
@click.option("--keep-best", type=click.IntRange(1), metavar="N", help="Keep the best N by --metric.")
@click.option("--metric", metavar="NAME", help="One of the metrics that list shows.")
@click.option("--mode", type=click.Choice(["min", "max"]), default="min", help="Which end is best. The default is min.")
@click.option("--set-aside", "quarantined", is_flag=True, help="Empty set-aside/, which holds quarantined checkpoints.")
@click.option("--yes", is_flag=True, help="Remove them. Without this, it only shows what it would remove.")
@usual_options
def prune(run_dir: str, quarantined: bool, yes: bool, as_json: bool, **rule: Any) -> int:
    """Remove old checkpoints by the rule that a run's retention follows.

    It is safe beside a live run. Pinned checkpoints, a Trainer's best one and the newest valid one always stay.
    """
    from safeckpt.runs.pruning import plan_pruning
    from safeckpt.runs.retention import Retention

    if (rule["keep_best"] is None) != (rule["metric"] is None):
        raise click.UsageError("--keep-best and --metric go together.")
    if (retention := Retention(**rule)).keeps_all and not quarantined:
        raise click.UsageError("Say what to keep, as with --keep-last 3, or pass --set-aside.")
    with working("Checking"):
        pruning = plan_pruning(_existing_folder(run_dir), retention, quarantined=quarantined)
    sizes = pruning.apply() if yes else pruning.sizes
    if as_json:
        show_json({"removed": yes, **_totalled(sizes)})
    else:
        run_views.show_pruning(sizes, is_done=yes)
    return OK


ALL = [doctor, latest, list_checkpoints, pin, unpin, prune]
