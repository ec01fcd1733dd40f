"""`SafeCheckpointCallback`, for the Trainer of transformers."""

from safeckpt.integrations.needs import framework

framework("transformers", "transformers")

from safeckpt.integrations.transformers.callback import SafeCheckpointCallback  # noqa: E402

__all__ = ["SafeCheckpointCallback"]
