"""What `diagnose` sees of GPUs, on a machine that has none."""

import torch
from torch import nn

from safeckpt.diagnostics import diagnosing, memory

GIB = 1 << 30


def with_gpus_of(monkeypatch, nbytes):
    monkeypatch.setattr(diagnosing, "local_device", lambda: torch.device("cuda:0"))
    monkeypatch.setattr(memory, "capacity_of", lambda *_: nbytes)


def data_parallel(model, count):
    wrapper = nn.DataParallel(model)
    wrapper.device_ids = list(range(count))
    return wrapper


def by_code(findings):
    return {finding.code: finding for finding in findings}
