"""Trying again after a failure that passes."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from safeckpt.runtime.log import logger

T = TypeVar("T")

TRANSIENT = frozenset({errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET})
# About a quarter of a minute in all.
WAITS = (0.1, 0.4, 1.5, 4.0, 10.0)

# Not the global generator, which belongs to the training run.
_jitter = random.SystemRandom()


def retrying(action: Callable[[], T], codes: frozenset[int] = TRANSIENT) -> T:
    """What one call has given up on, an outer one does not try again."""
    waits = iter(WAITS)
    while True:
        try:
            return action()
        except OSError as error:
            if error.errno not in codes or _was_given_up(error):
                raise
            if (wait := next(waits, None)) is None:
                cause = f"{error.strerror}. Gave up after {len(WAITS) + 1} attempts"
                last = OSError(error.errno, cause, error.filename)
                vars(last)["was_given_up"] = True  # a class of our own would no longer be a TimeoutError
                raise last from None
            logger.info("Trying again after: %s", error)
        time.sleep(wait * _jitter.uniform(0.5, 1))


def _was_given_up(error: BaseException | None) -> bool:
    """Also if it has been raised again under another path."""
    return error is not None and (hasattr(error, "was_given_up") or _was_given_up(error.__context__))
