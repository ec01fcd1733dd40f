"""Checks safeckpt on a GPU and prints its speed there. It installs and downloads nothing."""

import argparse
import contextlib
import importlib
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
REQUIRED = ("torch", "numpy", "safetensors", "xxhash", "fsspec", "huggingface_hub", "tqdm")
# Each has a process of its own: an error of CUDA's spoils the rest of a process, and a framework fixes its device.
GROUPS = ("tensors", "loops", "engines", "frameworks", "figures")
SECONDS = 450


def run_group(name, device, folder):
    import torch

    from tests.gpu.harness import run_checks

    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} sees no GPU. Name another Python with PYTHON=, or pass ARGS='--device cpu'."
        )
    if name == "machine":
        hardware = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if device == "cuda" else "no GPU"
        print(f"Python {platform.python_version()}, torch {torch.__version__}, {os.cpu_count()} cores, {hardware}")
        return True
    module = importlib.import_module(f"tests.gpu.{name}")
    return run_checks(module.__name__, torch.device("cuda:0" if device == "cuda" else "cpu"), folder)


def in_own_process(name, device, folder, deadline):
    """Whether it has passed."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")]))
    usual = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    variables = usual | dict(os.environ) | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "DEADLINE": str(deadline)}
    if name == "frameworks":  # or they would use every GPU
        variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = [sys.executable, "-m", "tests.gpu.run", "--device", device, "--folder", folder, "--in-process", name]
    with subprocess.Popen(command, env=variables, start_new_session=True) as process:
        try:
            return process.wait(max(0, deadline - time.time())) == 0
        except subprocess.TimeoutExpired:
            print(f"FAILED   {name}: the time is up", flush=True)
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):  # with any ranks that it has left
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure, with 20 GB free")
    parser.add_argument("--in-process", help=argparse.SUPPRESS)
    arguments, started = parser.parse_args(), time.time()
    if arguments.in_process:
        sys.exit(not run_group(arguments.in_process, arguments.device, arguments.folder))
    if missing := [name for name in REQUIRED if importlib.util.find_spec(name) is None]:
        sys.exit(f"safeckpt needs {', '.join(missing)}, which {sys.executable} lacks. Install or add to PYTHONPATH.")
    with tempfile.TemporaryDirectory(prefix=".gpu-check-", dir=arguments.folder) as folder:
        context = arguments.device, os.path.abspath(folder), started + SECONDS
        if not in_own_process("machine", *context):
            sys.exit(1)
        failed = [name for name in arguments.only if not in_own_process(name, *context)]
    outcome = f"Failures in: {', '.join(failed)}" if failed else f"No check has failed on {arguments.device}"
    print(f"{outcome}. It took {time.time() - started:.0f} s.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
