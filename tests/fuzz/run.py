"""Fuzz the parsers with atheris. An input that fails is kept in FINDS; once mended, it goes to finds.json."""

import argparse
import logging
import random
import resource
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import atheris
import torch  # noqa: F401  # before the instrumenting, which it has no use for

with atheris.instrument_imports(include=["safeckpt"]):
    from tests.fuzz.mutating import mutated
    from tests.fuzz.targets import TARGETS

SECONDS_FOR_AN_INPUT = 10
MEMORY_MIB = 2048
FINDS = Path("build/fuzz/finds")


def mutate(data, most, seed):
    generator = random.Random(seed)
    changed = mutated(data, generator) if generator.random() < 0.85 else None
    return atheris.Mutate(data, most) if changed is None or len(changed) > most else changed


def going_on(target, prefix):
    """Keeps the first input that fails in each place, so that one fault does not hide the next."""

    seen = set()

    def attempt(data):
        try:
            target(data)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if "safeckpt" in Path(frame.filename).parts] or frames
            kept = Path(f"{prefix}{type(error).__name__}-{Path(ours[-1].filename).stem}-{ours[-1].lineno}")
            if kept not in seen:
                seen.add(kept)
                kept.write_bytes(data)
                print(f"{kept}: {error!r:.200}", flush=True)

    return attempt


def fuzz(name, seconds):
    (corpus := Path("build/fuzz", name)).mkdir(parents=True, exist_ok=True)
    FINDS.mkdir(exist_ok=True)
    logging.disable()
    with tempfile.TemporaryDirectory() as folder, atheris.instrument_imports(include=["safeckpt"]):
        target = TARGETS[name](Path(folder))
        for number, seed in enumerate(target.seeds()):
            (corpus / f"seed-{number}").write_bytes(seed)
            target(seed)  # which imports the rest of safeckpt
        # libFuzzer's own limit misses memory that is asked for and never touched.
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (MEMORY_MIB << 20),) * 2)
        limits = {"max_total_time": seconds, "timeout": SECONDS_FOR_AN_INPUT, "rss_limit_mb": MEMORY_MIB}
        flags = {
            **limits,
            "max_len": max(1 << 15, *(2 * len(seed) for seed in target.seeds())),
            "artifact_prefix": f"{FINDS / name}-",
            "verbosity": 0,
            "print_final_stats": 1,
        }
        arguments = [sys.argv[0], str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
        atheris.Setup(arguments, going_on(target, f"{FINDS / name}-"), custom_mutator=mutate)
        atheris.Fuzz()


def has_finds(name, seconds):
    """In a process of its own, which libFuzzer ends."""
    started, command = time.time(), [sys.executable, "-m", __spec__.name, "--seconds", str(seconds), "--here", name]
    has_crashed = subprocess.run(command).returncode != 0
    return has_crashed or any(path.stat().st_mtime >= started for path in FINDS.glob(f"{name}-*"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.here:
        fuzz(given.here, given.seconds)
    elif failed := [name for name in given.only if has_finds(name, given.seconds)]:
        sys.exit(f"Found a fault in: {', '.join(failed)}. See {FINDS}.")
