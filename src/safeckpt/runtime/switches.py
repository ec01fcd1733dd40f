"""The one environment variable that changes what safeckpt does."""

import os

_NAME = "SAFECKPT_RESTORE_CHECK"
WAY_ON = f"To go on all the same, set {_NAME}=warn"


def only_warns() -> bool:
    """Whether a check that could be mistaken about other people's objects is to warn, and not to raise."""
    if (setting := os.environ.get(_NAME, "").strip().lower()) not in ("", "raise", "warn"):
        raise ValueError(f"The environment variable {_NAME} is {setting!r}. Set it to 'raise' or 'warn'.")
    return setting == "warn"
