"""`safeckpt run`."""

import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence

import click

from safeckpt.cli.options import examples
from safeckpt.cli.output import say
from safeckpt.installation import environment
from safeckpt.installation.installing import announcement, is_first_rank
from safeckpt.storage import fs
from safeckpt.storage.locations import folder_path


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog=examples("safeckpt run python train.py", "safeckpt run --resume torchrun --nproc-per-node 8 train.py"),
)
@click.option("--resume", is_flag=True, help="Have a Trainer with no checkpoint go on from its newest valid one.")
@click.option("--background", is_flag=True, help="Have the frameworks write checkpoints while training goes on.")
@click.option("--incremental", is_flag=True, help="Have the Trainer and Accelerate write only what has changed.")
@click.option("--mirror", metavar="URL", help="Copy each Trainer or Accelerate checkpoint to this store or folder.")
@click.option("--strict", is_flag=True, help="Raise an error where a value would need a pickle.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: Sequence[str], mirror: str | None, **flags: bool) -> int:
    """Run a command, with safeckpt switched on in every Python process that it starts.

    Signals and the exit status are the command's own.
    """
    if shutil.which(command[0]) is None:
        fix = f"Run it as: safeckpt run python {command[0]}" if command[0].endswith(".py") else "Check its name."
        raise click.UsageError(f"{command[0]} is not a command that can be run. {fix}")
    if _skips_startup(command):
        raise click.UsageError("With -S, Python loads nothing at its start, so safeckpt would stay off. Leave -S out.")
    if mirror is not None and fs.is_local(folder := folder_path(mirror, None)):  # a bad URL shows now
        mirror = os.path.abspath(folder)
    if is_first_rank():
        say(announcement(mirror=mirror, **flags), stderr=True)
    variables = environment.for_children(flags, mirror)
    if sys.platform == "win32":  # which cannot replace a process
        return subprocess.call(command, env=variables)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    return os.execvpe(command[0], list(command), variables)


def _skips_startup(command: Sequence[str]) -> bool:
    line = " ".join([os.path.basename(command[0]), *command[1:]])
    return bool(re.match(r"python[\d.]*( -[bBdEiIOqsuvx]+)* -[bBdEiIOqsuvx]*S", line))
