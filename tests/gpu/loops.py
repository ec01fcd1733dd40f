"""A resumed loop equals an unbroken one, bit for bit."""

import torch
from torch import nn

import safeckpt
from tests.gpu.harness import check, skip_unless
from tests.support.compare import assert_same


def network(device):
    """Dropout draws from the device's own random state."""
    frozen = nn.Linear(301, 301).requires_grad_(False)
    layers = nn.Linear(64, 301), nn.BatchNorm1d(301), nn.Dropout(0.3), frozen, nn.Linear(301, 5)
    return nn.Sequential(*layers).to(device)


def assert_resumes(folder, device, *, wrap=lambda model: model, amp=None, seed=0, saving=None, **options):
    def train(seed):
        torch.manual_seed(seed)
        model, noise = wrap(network(device)), torch.Generator(device).manual_seed(seed)
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], **options)
        scaler = torch.amp.GradScaler(device.type, 64, growth_interval=2, enabled=amp == torch.float16)
        losses, state = [], {"model": model, "optimizer": optimizer, "scaler": scaler, "noise": noise}
        with safeckpt.Checkpointer(folder, state, timeout=60, **saving or {}) as ckpt:
            for step in range(ckpt.resume() + 1, 8):
                with torch.autocast(device.type, amp, enabled=amp is not None):
                    loss = model(torch.randn(8, 64, device=device, generator=noise)).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                losses.append(loss.item())
                if step <= 3:
                    ckpt.save(step)
        return losses, scaler.get_scale()

    (unbroken, scale), resumed = train(seed), train(seed + 100)
    assert resumed == (unbroken[3:], scale), (resumed, unbroken)


@check("foreach", "fused", "capturable")
def an_optimizer_resumes_exactly(folder, device, option):
    skip_unless(option != "capturable" or device.type == "cuda", "needs a GPU")
    assert_resumes(folder, device, **{option: True})


@check(torch.float16, torch.bfloat16)
def amp_resumes_exactly(folder, device, dtype):
    skip_unless(device.type == "cpu" or dtype == torch.float16 or torch.cuda.is_bf16_supported(), "needs a newer GPU")
    assert_resumes(folder, device, amp=dtype, fused=True)


@check("in the foreground", "in the background")
def an_incremental_run_resumes_exactly(folder, device, where):
    assert_resumes(folder, device, saving={"incremental": True, "background": "background" in where})
    assert (folder / "checkpoint-3" / "model-00002-of-00002.safetensors").stat().st_nlink == 2


@check()
def the_devices_random_state(folder, device):
    with safeckpt.Checkpointer(folder, {"step": 1}) as ckpt:
        torch.rand(1000, device=device)
        ckpt.save(1)
        drawn = torch.rand(1000, device=device)
        ckpt.resume()
    assert torch.equal(torch.rand(1000, device=device), drawn)


@check(only_on_gpu=True)
def a_captured_step_goes_on_after_a_resume(folder, device):
    model, batch = network(device).requires_grad_(), torch.randn(8, 64, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.01, device=device), capturable=True)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    def replayed():
        for _ in range(3):
            graph.replay()
        return {name: value.clone() for name, value in model.state_dict().items()}

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    with safeckpt.Checkpointer(folder, {"model": model, "optimizer": optimizer}) as ckpt:
        ckpt.save(1)
        unbroken = replayed()
        ckpt.resume()
    assert_same(replayed(), unbroken)
