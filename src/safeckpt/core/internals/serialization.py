"""Private state of torch that changes what `torch.save` and `torch.load` do."""

import torch


def skips_data() -> bool:
    """Within `torch.serialization.skip_data`, or under a FakeTensorMode."""
    is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return is_fake or bool(torch.serialization._serialization_tls.skip_data)
