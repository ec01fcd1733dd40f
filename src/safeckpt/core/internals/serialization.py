"""Private state of torch that changes what `torch.save` and `torch.load` do."""

import torch

from safeckpt.core.internals import imported


def skips_data() -> bool:
    """Within `torch.serialization.skip_data`, or under a FakeTensorMode."""
    is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return is_fake or bool(torch.serialization._serialization_tls.skip_data)


def maps_by_default() -> bool:
    config = imported("torch.utils.serialization", "config")  # not in torch 2.6
    return config is not None and bool(config.load.mmap)
