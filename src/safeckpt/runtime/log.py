"""The one logger."""

import logging

logger = logging.getLogger("safeckpt")
