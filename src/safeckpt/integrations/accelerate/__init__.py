"""`SafeCheckpointPlugin`, for Accelerate."""

from safeckpt.integrations.needs import framework

framework("accelerate", "accelerate")

from safeckpt.integrations.accelerate.plugin import SafeCheckpointPlugin  # noqa: E402

__all__ = ["SafeCheckpointPlugin"]
