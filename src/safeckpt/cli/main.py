"""Running a command: one line for a mistake, and the exit status."""

import re
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import click

from safeckpt.cli.commands import commands, message_of
from safeckpt.cli.options import COULD_NOT_RUN, DAMAGED
from safeckpt.cli.output import say, show_json, styled, warnings_as_lines
from safeckpt.errors import CheckpointError, CorruptCheckpointError
from safeckpt.storage.remote.secrets import parts_of, without_credentials

_INTERRUPTED = 130


def run(arguments: Sequence[str]) -> int:
    try:
        with warnings_as_lines():
            return int(commands.main(list(arguments) or ["--help"], "safeckpt", standalone_mode=False) or 0)
    except click.Abort:
        return _INTERRUPTED
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "safeckpt"
        status, message = COULD_NOT_RUN, f"{error.format_message()} See `{command} --help`."
    except (CheckpointError, OSError, ValueError, ImportError, MemoryError) as error:
        status, message = DAMAGED if isinstance(error, CorruptCheckpointError) else COULD_NOT_RUN, message_of(error)
    except Exception as error:  # not the user's mistake, and its status must not pass for "damaged"
        for line in traceback.format_exc().splitlines():
            say(line, stderr=True)
        status, message = COULD_NOT_RUN, f"{error!r}. This may be a bug in safeckpt; please report it."
    for argument, url in ((argument, parts_of(argument)) for argument in arguments):
        message = message if url is None else message.replace(argument, url.public)
    message = without_credentials(re.sub(r"(unexpected extra arguments?) \(.*\)", r"\1.", message))
    if "--json" in arguments and arguments[0] != "run":
        show_json({"error": message})
    say(styled("error: ", "red"), message, stderr=True)
    return status


def main() -> NoReturn:
    sys.exit(run(sys.argv[1:]))
