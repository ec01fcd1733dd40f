"""Values and strides, the order of copies and kernels, and memory."""

import contextlib
import os

import torch
from torch import nn

import safeckpt
from tests.gpu.harness import check, skip_unless
from tests.support.compare import assert_same, shares_memory

ELEMENTS = 40_000_000


def save(way, state, folder):
    """Returns a function that waits, and gives what has been saved."""
    if way == "save":
        safeckpt.save(state, folder / "file")
        return lambda: safeckpt.load(folder / "file")
    if way == "save_async":
        saving = safeckpt.save_async(state, folder / "file")
        return lambda: saving.result() or safeckpt.load(folder / "file")
    ckpt = safeckpt.Checkpointer(folder, {"state": state})
    ckpt.save(1)
    return lambda: ckpt.close() or safeckpt.load(folder / "checkpoint-1")["state"]


WAYS = ("save", "save_async", "Checkpointer")


@check(*WAYS)
def values_and_strides(folder, device, way):
    noise = torch.randint(256, (48, 64), dtype=torch.uint8, device=device)
    dtypes = [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.complex128, torch.uint16]
    dense, large = torch.randn(6, 5, 4, 3, device=device), torch.randn(3000, 6001, device=device)
    state = [
        large,
        large.t()[7:],
        (large * 2).t(),
        dense.to(memory_format=torch.channels_last),
        (large + 1)[:, ::3],
        *(view for dtype in dtypes for view in (noise.clone().view(dtype), noise.clone().view(dtype).t()[::2])),
        noise > 9,
        torch.randn(5, dtype=torch.complex64, device=device).conj(),
        dense[0, 0].relu().to_sparse(),
        dense[0, 0].relu().to_sparse_csr(),
        dense.sum(),
        dense[:0].clone(),
        dense[0, 0, 0].clone().expand(7, 3),
        nn.Parameter(dense + 1),
        torch.ones(3),
    ]
    assert_same(loaded := save(way, state, folder)(), state)
    assert shares_memory(*loaded[:2]) and [each.stride() for each in loaded[:4]] == [e.stride() for e in state[:4]]


@check()
def a_pickle_and_each_form_of_map_location(folder, device):
    torch.save(state := [torch.randn(7, 5, device=device).t(), torch.ones(2)], path := folder / "file.pt")
    assert_same(safeckpt.load(path), state)
    safeckpt.save(state, path := folder / "file")
    for map_location in (device, {"cpu": device}, lambda storage, _: storage.to(device=device)):
        assert_same(safeckpt.load(path, map_location), [each.to(device) for each in state])


@check()
def load_into_crosses_devices(folder, device):
    for source, target in (("cpu", device), (device, "cpu")):
        saved, model = (nn.Sequential(nn.Linear(64, 301), nn.BatchNorm1d(301)).to(each) for each in (source, target))
        optimizers = [torch.optim.AdamW(each.parameters(), fused=True) for each in (saved, model)]
        saved(torch.randn(8, 64, device=source)).square().sum().backward()
        optimizers[0].step()
        safeckpt.save({"model": saved, "optimizer": optimizers[0]}, folder / "file")
        safeckpt.load_into({"model": model, "optimizer": optimizers[1]}, folder / "file")
        stock = torch.optim.AdamW(model.parameters(), fused=True)
        stock.load_state_dict(optimizers[0].state_dict())
        assert_same(optimizers[1].state_dict(), stock.state_dict())
        assert_same(model.state_dict(), saved.to(target).state_dict())


def keep_busy(device):
    """Queues work on the current stream that outlasts any copy here."""
    side = 8192 if device.type == "cuda" else 8
    matrix = torch.rand(side, side, device=device)
    for _ in range(20):
        matrix @ matrix


def on_each_stream(device):
    yield contextlib.nullcontext()
    if device.type == "cuda":
        torch.cuda.synchronize()
        yield torch.cuda.stream(torch.cuda.Stream())


@check(*WAYS)
def a_save_while_kernels_are_queued(folder, device, way):
    for value, stream in enumerate(on_each_stream(device), 1):
        with stream:
            tensor = torch.zeros(ELEMENTS, device=device)
            keep_busy(device)
            (folder / str(value)).mkdir()
            finish = save(way, [tensor.fill_(value)], folder / str(value))
            tensor.fill_(-1)
            assert finish()[0].eq(value).all()


@check()
def a_load_while_kernels_are_queued(folder, device):
    safeckpt.save({"tensor": (saved := torch.rand(ELEMENTS))}, path := folder / "file")
    for stream in on_each_stream(device):
        with stream:
            tensor = torch.zeros(ELEMENTS, device=device)
            keep_busy(device)
            tensor.fill_(-1)
            safeckpt.load_into({"tensor": tensor}, path)
            assert torch.equal(tensor.cpu(), saved)
            keep_busy(device)
            tensor.fill_(-1)
            del tensor  # the load gets this memory while the fill is still queued
            assert torch.equal(safeckpt.load(path, device)["tensor"].cpu(), saved)


@check()
def a_forked_worker_after_a_background_save(folder, device):
    save("save_async", torch.ones(1000, device=device), folder)()
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork", timeout=30)
    assert sum(loader) == 6


def extra_on_device(device, action):
    """In MiB."""
    if device.type != "cuda":
        action()
        return 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


@check()
def no_second_copy_on_the_device(folder, device):
    """A snapshot makes 64 MiB of a strided tensor contiguous at a time, and the others 8."""
    side = 12_000 if device.type == "cuda" else 1000
    state = {"plain": torch.rand(side, side, device=device), "transposed": torch.rand(side, side, device=device).t()}
    narrow, path = {name: torch.empty_like(each, dtype=torch.bfloat16) for name, each in state.items()}, folder / "file"
    for name, limit, action in [
        ("save_async", 80, lambda: safeckpt.save_async(state, path).result()),
        ("save", 32, lambda: safeckpt.save(state, path)),
        ("load_into", 32, lambda: safeckpt.load_into(state, path)),
        ("load_into with a cast", 32, lambda: safeckpt.load_into(narrow, path)),
        ("load", 32 + 8 * side**2 / 2**20, lambda: safeckpt.load(path)),
    ]:
        extra = extra_on_device(device, action)
        assert extra <= limit, f"{name} took {extra:.0f} MiB"
    assert_same(narrow, {name: each.bfloat16() for name, each in state.items()})


@check()
def close_gives_the_snapshot_back(folder, device):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def pinned():
        """What torch's allocator holds, whether in use or cached, under the name that each release has for it."""
        stats = torch.cuda.host_memory_stats()
        return stats.get("reserved_bytes.current", stats.get("allocated_bytes.current"))

    skip_unless(device.type == "cpu" or hasattr(torch.cuda, "host_memory_stats"), "needs torch 2.7")
    tensor, held = torch.rand(ELEMENTS, device=device), resident if device.type == "cpu" else pinned
    with safeckpt.Checkpointer(folder, {"tensor": tensor}) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        during = held()
    assert during - held() > 0.9 * tensor.nbytes, (during, held())
