"""What a user does with safeckpt and none of its extras."""

import importlib
import pathlib
import subprocess
import sys
from functools import partial

import torch

import safeckpt


def train(root, stop):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = safeckpt.ResumableLoader(torch.utils.data.DataLoader(torch.rand(16, 4), 2, shuffle=True))
    with safeckpt.Checkpointer(root, {"model": model, "optimizer": optimizer, "data": loader}, every=2) as ckpt:
        first = ckpt.resume() + 1
        for step, batch in zip(range(first, stop + 1), loader, strict=False):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            ckpt.maybe_save(step)
    return first, model


home = pathlib.Path(safeckpt.__file__).parent
assert home.is_relative_to(sys.prefix) and (home / "py.typed").exists()

train("run", stop=5)
first, resumed = train("run", stop=8)
safeckpt.save(train("unbroken", stop=8)[1], "weights/", max_shard_size=64)
assert first == 5 and safeckpt.diff("weights", safeckpt.latest("run"), entry="model").equal

safeckpt.save({"weight": (weight := torch.rand(2048, 4096)), "step": 7}, "state.safetensors")
assert torch.equal(safeckpt.load("state.safetensors")["weight"], weight)

needs = {
    name: partial(importlib.import_module, f"safeckpt.integrations.{name}")
    for name in ("transformers", "accelerate", "lightning")
}
needs |= {
    extra: partial(safeckpt.load, f"{scheme}://127.0.0.1/a")
    for extra, scheme in {"s3": "s3", "gcs": "gs", "http": "http"}.items()
}
for extra, use in needs.items():
    try:
        use()
    except ImportError as error:
        assert f"pip install 'safeckpt[{extra}]'" in str(error), error
    else:
        raise AssertionError(f"{extra} is installed")
# With PYTHONPATH gone, only the installed .pth file can switch safeckpt on.
saving = [sys.executable, "-E", "-c", "import torch; torch.save(1, 'one.pt')"]
subprocess.run([sys.executable, "-m", "safeckpt", "run", *saving], check=True)
assert safeckpt.inspect("one.pt").format == "safeckpt"
print(f"safeckpt {safeckpt.__version__} resumes bit for bit, and names each extra that it lacks.")
