"""One interrupted run, resumed by stock torch and by safeckpt, beside the unbroken run."""

import pkgutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

import safeckpt
from tests.support.compare import bits
from tests.support.runs import seed_all

BEFORE, AFTER = 7, 6


@dataclass
class Case:
    build: Callable
    """From a seed for what is not the same in each launch, to a state with a "model"."""
    step: Callable
    """Takes the state and the step's number."""


def _train(case, state, steps):
    for number in steps:
        seed_all(number)
        case.step(state, number)
    return state


def _finish(case, state):
    model = _train(case, state, range(BEFORE, BEFORE + AFTER))["model"]
    return {name: bits(value) for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}


def _by_stock(case, path):
    state, saved = case.build(1), torch.load(path, weights_only=False)
    for key, value in state.items():
        value.load_state_dict(saved[key])
    return _finish(case, state)


def _from_a_file(case, state, folder):
    safeckpt.save(state, folder / "file")
    safeckpt.load_into(resumed := case.build(1), folder / "file")
    return resumed


def _from_a_run(case, state, folder):
    with safeckpt.Checkpointer(folder / "run", state, background=False, signals=()) as ckpt:
        _train(case, state, range(BEFORE))
        ckpt.save(BEFORE)
    with safeckpt.Checkpointer(folder / "run", resumed := case.build(1), signals=()) as ckpt:
        assert ckpt.resume() == BEFORE
    return resumed


def verdict(case, folder):
    """ "exact", or why stock torch is no oracle here. It asserts that safeckpt does no worse."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        state = _train(case, case.build(0), range(BEFORE))
        try:
            torch.save({key: value.state_dict() for key, value in state.items()}, folder / "stock")
            classes = list(map(_found, torch.serialization.get_unsafe_globals_in_checkpoint(folder / "stock")))
            stock = _by_stock(case, folder / "stock")
        except Exception as error:
            stock, classes = error, []
        unbroken = _finish(case, state)
        results = []
        # What stock torch.load must be told to allow, safeckpt is told too.
        with torch.serialization.safe_globals([each for each in classes if isinstance(each, type)]):
            for resume, steps in ((_from_a_file, BEFORE), (_from_a_run, 0)):
                try:
                    results.append(_finish(case, resume(case, _train(case, case.build(0), range(steps)), folder)))
                except safeckpt.CheckpointError as error:
                    if stock == unbroken:
                        raise
                    results.append(error)
    for result in results:
        # State that an object keeps out of its state_dict is lost to both alike.
        is_as_good = isinstance(result, Exception) or result == stock
        assert result == unbroken or (stock != unbroken and is_as_good), "safeckpt is silently wrong"
    if stock == unbroken:
        return "exact"
    ours = "exact" if results == [unbroken] * 2 else "raises" if isinstance(results[0], Exception) else "the same"
    return f"stock {'raises' if isinstance(stock, Exception) else 'is inexact'}, safeckpt {ours}"


def _found(name):
    return pkgutil.resolve_name(name)
