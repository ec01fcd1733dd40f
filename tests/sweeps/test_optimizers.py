"""Wherever stock torch resumes an optimizer or a scheduler exactly, so must safeckpt. `make test` takes a sample."""

import functools
import importlib.util
import json
import sys
from pathlib import Path

import pytest

from tests.support.depth import THOROUGH
from tests.support.processes import run
from tests.support.versions import is_older
from tests.sweeps import optimizers

SAMPLES = {
    "torch": ["AdamW-fused", "NAdam-bf16", "LBFGS", "Adafactor", "SequentialLR", "WarmUp"],
    "pytorch_optimizer": ["Lookahead", "TRAC", "SAM", "adafactor", "galore", "soap", "spam", "flashadamw-bf16"],
    "transformers": ["Adafactor", "cosine" if is_older("transformers", "5") else "greedy"],
    "bitsandbytes": ["AdamW8bit", "PagedLion8bit-bf16"],
    "torchao": ["AdamW8bit", "Adam4bit-bf16"],
    "galore_torch": ["GaLoreAdamW"],
}
TIMMS_SAMPLE = ["lookahead_adamw", "adafactorbv", "cosine"]


@functools.cache
def cases_of(library):
    return dict(getattr(optimizers, f"of_{library}")())


def cases():
    for library, sample in SAMPLES.items():
        if importlib.util.find_spec(library) is None:
            yield pytest.param(library, None, marks=pytest.mark.skip(f"needs {library}"))
        else:
            names = cases_of(library) if THOROUGH else sample
            yield from ((library, name) for name in names)


@pytest.mark.parametrize(("library", "name"), list(cases()))
def test_it_resumes_as_well_as_with_stock_torch(tmp_path, library, name):
    found = optimizers.outcome(cases_of(library)[name], tmp_path)
    assert found == "exact" or name not in SAMPLES[library]
    if found.startswith("does not run"):
        pytest.skip(found)


def test_timms():
    if not (vision := Path(sys.prefix, "vision")).is_dir():
        pytest.skip("needs requirements/vision.txt")
    command = [sys.executable, "-m", "tests.sweeps.optimizers", *([] if THOROUGH else TIMMS_SAMPLE)]
    found = json.loads(run(command, PYTHONPATH=str(vision)))
    assert [found[name] for name in TIMMS_SAMPLE] == ["exact"] * len(TIMMS_SAMPLE)
    assert {name: each for name, each in found.items() if not each.startswith(("exact", "stock"))} == {}
