"""The environment variables by which a user overrules a check, without editing a script."""

import os

_NAME = "SAFECKPT_RESTORE_CHECK"
WAY_ON = f"To go on all the same, set {_NAME}=warn"
AS_IS = "SAFECKPT_RESUME_AS_IS"


def only_warns() -> bool:
    """Whether a check that could be mistaken about other people's objects is to warn, and not to raise."""
    if (setting := os.environ.get(_NAME, "").strip().lower()) not in ("", "raise", "warn"):
        raise ValueError(f"The environment variable {_NAME} is {setting!r}. Set it to 'raise' or 'warn'.")
    return setting == "warn"


def is_taken_as_is(folder: str) -> bool:
    """Whether this checkpoint was changed on purpose. The variable names one, so it is safe to leave set."""
    named = os.path.expanduser(os.environ.get(AS_IS, "").strip())
    return bool(named) and os.path.realpath(named) == os.path.realpath(folder)


def as_is_advice(folder: str) -> str:
    return f"If that is meant, set {AS_IS}={folder} to resume from it as it is. What it lacks then starts afresh."
