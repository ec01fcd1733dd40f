"""Each library's optimizers and schedulers. As a script: the verdicts on timm's, which need a process of their own."""

import contextlib
import inspect
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.support.optimizers import SCHEDULER_ARGUMENTS, subclasses
from tests.sweeps.oracle import BEFORE, Case, verdict


class Net(nn.Module):
    """Its widest matrix has the 4,096 elements from which state is quantized."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)
        self.frozen = nn.Linear(16, 64).requires_grad_(False)
        self.wide, self.head = nn.Linear(64, 64), nn.Linear(64, 3)

    def forward(self, images):
        hidden = self.frozen(self.norm(self.conv(images)).flatten(1))
        return self.head(self.wide(hidden).tanh())


def loss_of(model, number):
    images = torch.randn(5, 2, 4, 4, generator=torch.Generator().manual_seed(number))
    return (model(images.to(model.head.weight.dtype)).float() - 1).square().mean()


def step(state, number, *, second_order=False, sparse=False, twice=False):
    model, optimizer = state["model"], state["optimizer"]

    @torch.enable_grad()
    def closure():
        model.zero_grad()
        (loss := loss_of(model, number)).backward(create_graph=second_order)
        for parameter in model.parameters() if sparse else ():
            parameter.grad = parameter.grad if parameter.grad is None else parameter.grad.to_sparse()
        return loss

    getattr(optimizer, "train", bool)()
    loss = closure()
    optimizer.step(closure) if twice else optimizer.step()
    if (scheduler := state.get("scheduler")) is not None:
        arguments = inspect.signature(scheduler.step).parameters
        timms = {"epoch": number + 1, "metric": 1.0} if "metric" in arguments else {}
        scheduler.step(*[loss.item() + number % 3] * ("metrics" in arguments), **timms)


def case(make, schedule=None, dtype=torch.float32, **stepping):
    def build(seed):
        torch.manual_seed(seed)
        state = {"model": (model := Net().to(dtype))}
        torch.manual_seed(7)
        state["optimizer"] = make(model)
        return state | ({} if schedule is None else {"scheduler": schedule(state["optimizer"])})

    return Case(build, partial(step, **stepping))


def over_all(cls, **settings):
    return lambda model: cls(model.parameters(), **settings)


def matrices(model):
    return [each for each in model.parameters() if each.dim() == 2]


def low_rank(model, **more):
    others = [each for each in model.parameters() if each.dim() != 2]
    projected = {"rank": 2, "update_proj_gap": 5, "scale": 0.5} | more
    return [{"params": matrices(model)} | projected, {"params": others}]


ADAMW = over_all(torch.optim.AdamW, lr=0.01)
SGD = over_all(torch.optim.SGD, lr=0.05, momentum=0.9)


class WarmUp(lr_scheduler.LRScheduler):
    """As in the warmup_scheduler package: its state holds the live scheduler that comes after it."""

    def __init__(self, optimizer):
        self.after = lr_scheduler.ExponentialLR(optimizer, 0.8)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 3:
            return [rate * (self.last_epoch + 1) / 3 for rate in self.base_lrs]
        self.after.step()
        return [rate * 0.8**self.after.last_epoch for rate in self.base_lrs]


def of_torch():
    special = {
        "LBFGS": case(lambda model: torch.optim.LBFGS(model.head.parameters(), lr=0.1, max_iter=2), twice=True),
        "Muon": case(lambda model: torch.optim.Muon(matrices(model))),
        "SparseAdam": case(over_all(torch.optim.SparseAdam), sparse=True),
        "SGD": case(SGD),
    }
    for cls in subclasses(torch.optim, torch.optim.Optimizer):
        yield cls.__name__, special.get(cls.__name__) or case(over_all(cls))
        if cls.__name__ not in special:
            yield f"{cls.__name__}-bf16", case(over_all(cls), dtype=torch.bfloat16)
    yield "AdamW-fused", case(over_all(torch.optim.AdamW, fused=True, lr=torch.tensor(0.01)))

    def scheduler(cls, optimizer):
        arguments = SCHEDULER_ARGUMENTS.get(cls.__name__, lambda _: [])(optimizer)
        return cls(*arguments) if cls is lr_scheduler.ChainedScheduler else cls(optimizer, *arguments)

    for cls in (*subclasses(lr_scheduler, lr_scheduler.LRScheduler), torch.optim.swa_utils.SWALR):
        yield cls.__name__, case(SGD, partial(scheduler, cls))
    yield "WarmUp", case(SGD, WarmUp)


def of_pytorch_optimizer():
    import pytorch_optimizer as library

    def muon_groups(model):
        others = [each for each in model.parameters() if each.dim() != 2]
        return [{"params": matrices(model), "use_muon": True}, {"params": others, "use_muon": False}]

    def without_convolution(model):
        model.conv.requires_grad_(False)
        return model

    def fused_backward(state, number):
        loss = loss_of(state["model"], number)
        state["optimizer"].fused_backward(loss, 0.01)

    def usual(name, cls, dtype):
        arguments = inspect.signature(cls).parameters
        settings = {"num_iterations": 20, "num_data": 100, "total_steps": 20}
        settings = {key: value for key, value in settings.items() if key in arguments}
        if name in ("lomo", "adalomo"):
            return Case(case(lambda model: cls(without_convolution(model)), dtype=dtype).build, fused_backward)
        if name in ("demo", "spectralsphere"):
            return case(lambda model: cls(matrices(model)), dtype=dtype)
        if "model" in arguments:
            return case(partial(cls, **settings), dtype=dtype)
        groups = muon_groups if "use_muon" in inspect.getsource(cls) else nn.Module.parameters
        if name in ("galore", "fira", "apollo"):
            groups = partial(low_rank, projection_type="std")
        stepping = {"second_order": name in ("adahessian", "sophiah"), "twice": name in ("alig", "bsam", "lbfgs")}
        return case(lambda model: cls(groups(model), **settings), dtype=dtype, sparse=name == "sparseadam", **stepping)

    for name in library.get_supported_optimizers():
        yield name, usual(name, library.load_optimizer(name), torch.float32)
        yield f"{name}-bf16", usual(name, library.load_optimizer(name), torch.bfloat16)
    for name in ("Lookahead", "OrthoGrad", "TRAC", "ScheduleFreeWrapper", "Magma"):
        yield name, case(lambda model, name=name: getattr(library, name)(ADAMW(model)))
    for name in ("SAM", "LookSAM", "FriendlySAM"):
        yield name, case(over_all(getattr(library, name), base_optimizer=torch.optim.AdamW), twice=True)
    yield "WSAM", case(lambda model: library.WSAM(model, model.parameters(), torch.optim.AdamW), twice=True)
    warm = {"t_max": 20, "max_lr": 0.05, "min_lr": 0.001, "init_lr": 0.001, "warmup_steps": 3}
    schedulers = {
        name: partial(getattr(library, name), **warm)
        for name in ("CosineScheduler", "LinearScheduler", "PolyScheduler")
    } | {
        "CosineAnnealingWarmupRestarts": partial(
            library.CosineAnnealingWarmupRestarts, first_cycle_steps=5, max_lr=0.05
        ),
        "REXScheduler": partial(library.REXScheduler, total_steps=20, max_lr=0.05),
        "chebyshev": partial(library.get_chebyshev_schedule, num_epochs=20),
        "wsd": partial(library.get_wsd_schedule, num_warmup_steps=2, num_stable_steps=3, num_decay_steps=9),
    }
    for name, schedule in schedulers.items():
        yield name, case(SGD, schedule)


def of_transformers():
    from transformers import SchedulerType, optimization

    yield "Adafactor", case(over_all(optimization.Adafactor), optimization.get_adafactor_schedule)
    yield "Adafactor-bf16", case(over_all(optimization.Adafactor, beta1=0.9), dtype=torch.bfloat16)
    more = {
        "cosine_with_min_lr": {"min_lr": 0.001},
        "cosine_warmup_with_min_lr": {"min_lr": 0.001},
        "warmup_stable_decay": {"num_decay_steps": 8},
        "greedy": {"patience": 1, "smooth": True, "window_size": 3},
    }
    for kind in SchedulerType:
        options = {"num_warmup_steps": 3, "num_training_steps": 20, "scheduler_specific_kwargs": more.get(kind.value)}
        yield kind.value, case(SGD, partial(optimization.get_scheduler, kind, **options))


def of_bitsandbytes():
    import bitsandbytes

    for cls in subclasses(bitsandbytes.optim, torch.optim.Optimizer):
        momentum = {"momentum": 0.9} if "momentum" in inspect.signature(cls).parameters else {}
        for suffix, dtype in (("", torch.float32), ("-bf16", torch.bfloat16)):
            yield cls.__name__ + suffix, case(over_all(cls, lr=0.01, **momentum), dtype=dtype)


def of_torchao():
    from torchao import optim

    for name in (name for name in optim.__all__ if name != "CPUOffloadOptimizer"):
        for suffix, dtype in (("", torch.float32), ("-bf16", torch.bfloat16)):
            yield name + suffix, case(over_all(getattr(optim, name)), dtype=dtype)


def of_galore_torch():
    import galore_torch

    for name in ("GaLoreAdamW", "GaLoreAdafactor"):
        yield name, case(lambda model, name=name: getattr(galore_torch, name)(low_rank(model, proj_type="std")))


def of_timm():
    # torchvision expects these from its compiled part, which timm's optimizers do not need.
    for operator in ("nms", "qnms") if torch.version.cuda is None else ():
        torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
    from timm import optim, scheduler

    for name in (*optim.list_optimizers(exclude_filters=["fused*", "bnb*"]), "lookahead_adamw", "lookahead_sgd"):
        small = {"max_size_triangular": 8} if "kron" in name else {}  # or each step takes a second
        make = partial(optim.create_optimizer_v2, opt=name, lr=0.01, weight_decay=0.01, **small)
        for suffix, dtype in (("", torch.float32), ("-bf16", torch.bfloat16)):
            yield name + suffix, case(make, dtype=dtype, second_order=name == "adahessian")
    for name in ("cosine", "tanh", "step", "multistep", "plateau", "poly", "wsd"):
        options = {"sched": name, "num_epochs": 20, "warmup_epochs": 2, "decay_epochs": 3, "decay_milestones": (4, 9)}
        yield name, case(SGD, lambda optimizer, options=options: scheduler.create_scheduler_v2(optimizer, **options)[0])


def outcome(each, folder):
    """The verdict, or what keeps the case from running at all without any checkpoint."""
    with torch.compiler.set_stance("force_eager"):  # torchao compiles each step
        try:
            state = each.build(0)
            for number in range(BEFORE):
                each.step(state, number)
            assert all(parameter.isfinite().all() for parameter in state["model"].parameters()), "it diverges"
            state["optimizer"].state_dict(), state.get("scheduler", state["model"]).state_dict()
        except Exception as error:
            return f"does not run: {error!r:.150}"
        return verdict(each, folder)


if __name__ == "__main__":
    found = {}
    for name, each in of_timm():
        if not sys.argv[1:] or name in sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
                try:
                    found[name] = outcome(each, Path(folder))
                except Exception as error:
                    found[name] = f"FAILED: {error!r}"
    print(json.dumps(found))
