"""Whole runs on a GPU. Each also runs on the CPU, where it can, so that it cannot rot unseen."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safeckpt
from tests.support.compare import assert_same
from tests.support.processes import python, run
from tests.support.runs import seed_all


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def group(device):
    """NCCL runs with one rank, so one GPU is enough."""
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def network(device):
    return nn.Sequential(nn.Linear(64, 301), nn.BatchNorm1d(301), nn.Dropout(0.3), nn.Linear(301, 5)).to(device)


def assert_resumes(root, device, wrap=lambda model: model, amp=False, **options):
    def train(seed, steps):
        seed_all(seed)
        model, noise = wrap(network(device)), torch.Generator(device).manual_seed(seed)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        scaler = torch.amp.GradScaler(device.type, growth_interval=2, enabled=amp)
        state = {"model": model, "optimizer": optimizer, "scaler": scaler, "noise": noise}
        losses = []
        with safeckpt.Checkpointer(root, state) as ckpt:
            for step in range(ckpt.resume() + 1, steps + 1):
                with torch.autocast(device.type, torch.float16, enabled=amp):
                    loss = model(torch.randn(8, 64, device=device, generator=noise)).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                losses.append(loss.item())
                if step == 3:
                    ckpt.save(step)
        return losses[-4:], scaler.get_scale(), len(losses)

    unbroken = train(0, 7)
    assert train(1, 7) == (*unbroken[:2], 4)


@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("option", ["foreach", "fused", "capturable"])
def test_a_loop_resumes_exactly(tmp_path, device, option, amp):
    if option == "capturable" and device.type == "cpu":
        pytest.skip("torch has no capturable optimizers on the CPU")
    assert_resumes(tmp_path, device, amp=amp, **{option: True})


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2", "fsdp2 with offloading"])
def test_an_engine_resumes_exactly(tmp_path, device, group, engine):
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    if engine in ("fsdp1", "fsdp2 with offloading") and device.type == "cpu":
        pytest.skip("needs a device other than the CPU")
    mesh = init_device_mesh(device.type, (1,))
    wrap = {
        "ddp": nn.parallel.DistributedDataParallel,
        "fsdp1": lambda model: fsdp.FullyShardedDataParallel(model, device_id=device),
        "fsdp2": lambda model: fsdp.fully_shard(model, mesh=mesh) or model,
        "fsdp2 with offloading": lambda model: (
            fsdp.fully_shard(model, mesh=mesh, offload_policy=fsdp.CPUOffloadPolicy()) or model
        ),
    }[engine]
    assert_resumes(tmp_path, device, wrap)


def test_values_of_every_kind_come_back(path, device):
    noise = torch.randint(256, (48, 64), dtype=torch.uint8, device=device)
    dtypes = [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.complex128, torch.uint16]
    dense = torch.randn(6, 5, 4, 3, device=device)
    state = [
        *(view for dtype in dtypes for view in (noise.clone().view(dtype), noise.clone().view(dtype).t()[::2])),
        noise > 9,
        dense.to(memory_format=torch.channels_last),
        dense[0, 0].relu().to_sparse(),
        dense[0, 0].relu().to_sparse_csr(),
        dense.sum(),
        dense[:0].clone(),
        dense[0, 0, 0].clone().expand(7, 3),
        nn.Parameter(dense + 1),
    ]
    safeckpt.save(state, path)
    assert_same(safeckpt.load(path), state)
    torch.save(state[-7:], pickled := path.with_suffix(".pt"))
    assert_same(safeckpt.load(pickled), torch.load(pickled))


def test_load_into_crosses_devices(path, device):
    for source, target in (("cpu", device), (device, "cpu")):
        saved, model = network(source), network(target)
        optimizers = [torch.optim.AdamW(each.parameters(), fused=True) for each in (saved, model)]
        saved(torch.randn(8, 64, device=source)).sum().backward()
        optimizers[0].step()
        safeckpt.save({"model": saved, "optimizer": optimizers[0]}, path)
        safeckpt.load_into({"model": model, "optimizer": optimizers[1]}, path)
        stock = torch.optim.AdamW(model.parameters(), fused=True)
        stock.load_state_dict(optimizers[0].state_dict())
        assert_same(optimizers[1].state_dict(), stock.state_dict())
        assert_same(model.state_dict(), saved.to(target).state_dict())


def keep_busy():
    """Queues about a second of work on the current stream."""
    matrix = torch.rand(8192, 8192, device="cuda")
    for _ in range(40):
        matrix @ matrix


@pytest.mark.gpu
@pytest.mark.parametrize("background", [False, True])
def test_a_save_lies_between_the_kernels_around_it(tmp_path, background):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(50_000_000, device="cuda")
        with safeckpt.Checkpointer(tmp_path, {"tensor": tensor}, background=background) as ckpt:
            for step in (1, 2):
                keep_busy()
                tensor.fill_(step)
                ckpt.save(step)
                tensor.fill_(-1)
    for step in (1, 2):
        assert safeckpt.load(tmp_path / f"checkpoint-{step}", "cpu")["tensor"].eq(step).all()


@pytest.mark.gpu
@pytest.mark.parametrize("stream", [torch.cuda.default_stream, torch.cuda.Stream])
def test_a_load_lies_between_the_kernels_around_it(path, stream):
    safeckpt.save({"tensor": (saved := torch.rand(50_000_000))}, path)
    with torch.cuda.stream(stream()):
        tensor = torch.zeros(50_000_000, device="cuda")
        keep_busy()
        tensor.fill_(-1)
        safeckpt.load_into({"tensor": tensor}, path)
        assert torch.equal(tensor.cpu(), saved)
        keep_busy()
        tensor.fill_(-1)
        del tensor  # the load gets this memory while the fill is still queued
        assert torch.equal(safeckpt.load(path, "cuda")["tensor"].cpu(), saved)


@pytest.mark.gpu
def test_a_captured_step_goes_on_after_a_resume(tmp_path):
    model, batch = network("cuda"), torch.randn(8, 64, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.01, device="cuda"), capturable=True)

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
    with safeckpt.Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}) as ckpt:
        ckpt.save(1)
        unbroken = replayed()
        ckpt.resume()
    assert_same(replayed(), unbroken)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{"bf16": True, "background": True}, {"fp16": True}, {}], ids=str)
def test_the_trainer_resumes_exactly(tmp_path, settings):
    from tests.support import trainers

    trainers.assert_resumes(tmp_path, (4, 12), trainers.lora, use_cpu=False, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_lightning_resumes_exactly(tmp_path, precision):
    from tests.support.lightnings import fit, outcome

    settings = {"accelerator": "gpu", "devices": 1, "precision": precision}
    unbroken = fit(tmp_path, **settings)
    resumed = fit(tmp_path / "again", seed=1, resume=tmp_path / "step=7.ckpt", **settings)
    assert_same(outcome(resumed), outcome(unbroken))


def test_accelerate_resumes_exactly(tmp_path, device):
    """In a process of its own, since an Accelerator fixes the device and the precision for good."""
    pytest.importorskip("accelerate")
    code = """
        import sys
        from tests.support.accelerators import Job
        from tests.support.compare import assert_same
        from pathlib import Path

        root, settings = Path(sys.argv[1]), {"cpu": sys.argv[2] == "cpu", "mixed_precision": "fp16"}
        unbroken, resumed = Job(**settings).train(root), Job(1, **settings)
        resumed.accelerator.load_state(root / "step_3")
        resumed.train()
        assert resumed.accelerator.device.type == sys.argv[2]
        assert_same(*([each.state_dict() for each in job.models] for job in (resumed, unbroken)))
    """
    run(python(code, tmp_path, device.type))
