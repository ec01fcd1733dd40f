"""Trying again after a failure that passes."""

import errno
import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

logger = logging.getLogger("safeckpt")

T = TypeVar("T")

TRANSIENT = frozenset({errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET})
# About a quarter of a minute in all.
WAITS = (0.1, 0.4, 1.5, 4.0, 10.0)

_GAVE_UP = "Gave up after"
# Not the global generator, which belongs to the training run.
_jitter = random.SystemRandom()


def retrying(action: Callable[[], T], codes: frozenset[int] = TRANSIENT) -> T:
    """What one call has given up on, an outer one does not try again."""
    waits = iter(WAITS)
    while True:
        try:
            return action()
        except OSError as error:
            if error.errno not in codes or _GAVE_UP in str(error.strerror):
                raise
            if (wait := next(waits, None)) is None:
                cause = f"{error.strerror}. {_GAVE_UP} {len(WAITS) + 1} attempts"
                raise OSError(error.errno, cause, error.filename) from None
            logger.info("Trying again after: %s", error)
        time.sleep(wait * _jitter.uniform(0.5, 1))
