"""`SafeCheckpointIO` and `SafeCheckpointCallback`, for Lightning. Once this is imported, it reads our files."""

from safeckpt.integrations.lightning import adoption
from safeckpt.integrations.lightning.callback import SafeCheckpointCallback
from safeckpt.integrations.lightning.plugin import SafeCheckpointIO

__all__ = ["SafeCheckpointCallback", "SafeCheckpointIO"]

adoption.adopt_packages()
