"""Private calls to torch's accelerator backends."""

import torch


def empty_host_cache() -> None:
    """It has a public name only in the latest releases, and before that only in builds for CUDA."""
    if hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()
    elif hasattr(torch._C, "_host_emptyCache"):
        torch._C._host_emptyCache()
