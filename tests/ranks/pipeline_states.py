"""What else two stages may hold, and what is refused. Gradients are made up, so no schedule is needed."""

import copy
import importlib.machinery
import importlib.util
import os
import sys
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, SplitPoint, pipeline
from torch.distributed.tensor import Shard, distribute_tensor
from torch.optim import lr_scheduler

import safeckpt
from safeckpt.tensorio.read.reader import Reader, bytes_needed
from tests.support.cases import case, logged, rank, run_cases
from tests.support.compare import assert_same
from tests.support.files import flip, stock_tensors
from tests.support.models import WithExtraState, tiny
from tests.support.pipelines import CPU
from tests.support.sharded import resume_run, save_run
from tests.support.versions import is_older

VISION = Path(sys.prefix) / "vision"


def layers(seed=0, width=12):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))


def stage_of(module, index=rank, count=2, **options):
    return PipelineStage(module, index, count, CPU, **options)


def half(model):
    return model[2 * rank : 2 * rank + 2]


def holding(**children):
    return nn.Sequential(OrderedDict(children))


def stepped(*optimizers, steps=1):
    """The gradients follow from the values alone, so a part of a model steps as it does within the whole."""
    for optimizer in optimizers * steps:
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            parameter.grad = parameter.detach().cos()
        optimizer.step()
    return optimizers[0]


def run_of(module, build=lambda module: torch.optim.AdamW(module.parameters()), steps=1, staged=True):
    return {"model": stage_of(module) if staged else module, "optimizer": stepped(build(module), steps=steps)}


def as_saved(state):
    return {key: each.state_dict() for key, each in state.items()}


def unordered(value):
    if isinstance(value, dict):
        return {key: unordered(value[key]) for key in sorted(value)}
    return list(map(unordered, value)) if isinstance(value, list) else value


def by_both(root, state):
    """What a Checkpointer and `save` store, which must be the same."""
    save_run(root / "run", state, 1)
    safeckpt.save(state, root / "file")
    assert_same(loaded := safeckpt.load(root / "run/checkpoint-1"), safeckpt.load(root / "file"))
    return loaded


def assert_refused(root, state, pattern):
    for save in (lambda: save_run(root / "refused", state, 1), lambda: safeckpt.save(state, root / "refused/file")):
        with pytest.raises(safeckpt.UnsupportedValueError, match=pattern):
            save()
    dist.barrier()
    assert not [name for name in os.listdir(root / "refused") if not name.endswith(".lock")]


@case()
def it_is_what_one_process_saves(root):
    def build(seed):
        model = layers(seed)
        model[1], model[3] = WithExtraState({"seed": seed, "table": torch.randn(99)}), nn.Conv2d(3, 5, 3)
        model[2].register_buffer("nothing", torch.empty(0))
        model[2].twin = model[2].weight
        return model.to(memory_format=torch.channels_last)

    def named(module):
        return torch.optim.AdamW(module.named_parameters(), lr=torch.tensor(0.01), foreach=False)

    expected = as_saved(run_of(build(0), named, staged=False))
    loaded = by_both(root, {"step": 7, "nested": [run_of(half(build(0)), named)]})
    assert_same(loaded, {"step": 7, "nested": [expected]})
    assert loaded["nested"][0]["model"]["2.twin"] is loaded["nested"][0]["model"]["2.weight"]
    target = {"step": 0, "nested": [run_of(part := half(build(1)), named, steps=0)]}
    assert resume_run(root / "run", target) == 1 and target["step"] == 7
    own = run_of(half(build(0)), named, staged=False)
    assert_same(unordered(as_saved(target["nested"][0] | {"model": part})), unordered(as_saved(own)))


@case()
def a_weight_under_one_name_in_both_stages_is_stored_once(root):
    def build(seed):
        torch.manual_seed(seed)
        return holding(shared=nn.Linear(20, 20), first=nn.Linear(2, 2), second=nn.Linear(2, 2))

    def part(seed):
        delattr(model := build(seed), "first" if rank else "second")
        return model

    assert_same(by_both(root, run_of(part(0))), as_saved(run_of(build(0), staged=False)))
    files = (root / "run/checkpoint-1/state").glob("model.pieces-*")
    assert sum("shared.weight" in name for file in files for name in stock_tensors(file)) == 1
    resume_run(root / "run", target := run_of(model := part(1), steps=0))
    assert_same(as_saved(target | {"model": model}), as_saved(run_of(part(0), staged=False)))

    drifted = run_of(model := part(0))
    drifted["optimizer"].state[model.shared.weight]["exp_avg"][19, 19] += rank
    assert_refused(root, drifted, r"stages 0 and 1 differ in the state of model.shared.weight")
    drifted["optimizer"].param_groups[0]["lr"] = rank
    assert_refused(root, drifted, r"both step 'model.shared.weight', in groups with different settings")
    model.shared.weight.data[19, 19] += rank
    assert_refused(root, {"model": stage_of(model)}, r"'model.shared.weight': stages 0 and 1 hold different values")


@case()
def equal_weights_under_two_names_are_tied_only_if_that_is_no_coincidence(root):
    def is_tied(name, state):
        (root / name).mkdir(exist_ok=True)
        weights = by_both(root / name, state)["model"]
        return weights["a.weight"] is weights["b.weight"]

    def clone():
        return holding(**{"ab"[rank]: layers()[0]})

    assert not is_tied("fresh", {"model": stage_of(clone())})
    assert not is_tied("unstepped", run_of(clone(), steps=0))
    assert is_tied("trained", run_of(clone()))
    state = run_of(model := clone())
    state["optimizer"].state[model[0].weight]["exp_avg_sq"][5, 5] += rank
    assert not is_tied("other-moments", state)
    assert not is_tied("vectors", run_of(holding(**{"ab"[rank]: nn.LayerNorm(99)})))
    ends = holding(b=layers()[0]) if rank else holding(a=nn.Embedding.from_pretrained(layers()[0].weight))
    assert is_tied("embedding", {"model": stage_of(ends)})
    ends[0].weight.data[5, 5] += rank
    assert not is_tied("drifted", {"model": stage_of(ends)})


@case()
def a_tie_is_found_however_each_stage_has_cut_it(root):
    mesh, alone = init_device_mesh("cpu", (2,)), dist.new_subgroups(1)[0]
    torch.manual_seed(0)
    modules, values = [holding(embed=nn.Embedding(9, 10)), holding(head=nn.Linear(10, 9, False))], torch.randn(9, 10)
    for dim, module in enumerate(modules):
        module[0].weight = nn.Parameter(distribute_tensor(values, mesh, [Shard(dim)]))
    weights = by_both(root, {"model": [stage_of(each, n, group=alone) for n, each in enumerate(modules)]})["model"]
    assert weights["head.weight"] is weights["embed.weight"] and torch.equal(weights["head.weight"], values)


def with_rates_by_layer(module):
    groups = [{"params": layer.parameters(), "lr": 0.1 / (1 + int(name))} for name, layer in module.named_children()]
    optimizer = torch.optim.AdamW(groups)
    phases = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    phases += [lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return {"optimizer": optimizer, "scheduler": lr_scheduler.SequentialLR(optimizer, phases, [2, 4])}


def scheduled(state, steps):
    for _ in range(steps):
        stepped(state["optimizer"])
        state["scheduler"].step()
    return state


@case()
def groups_that_differ_by_stage_stay_apart_also_in_the_scheduler(root):
    whole = scheduled({"model": (model := layers())} | with_rates_by_layer(model), 3)
    saved = scheduled({"model": stage_of(part := half(layers()))} | with_rates_by_layer(part), 3)
    assert_same(by_both(root, saved), as_saved(whole))
    other = layers(1)[3:] if rank else layers(1)[:3]
    resume_run(root / "run", target := {"model": stage_of(other)} | with_rates_by_layer(other))
    scheduled(target, 3), scheduled(whole, 3)
    assert_same(dict(other.state_dict()), {name: model.state_dict()[name] for name in other.state_dict()})
    with pytest.raises(safeckpt.MismatchError, match="in one parameter group, and the checkpoint has them in groups"):
        safeckpt.load_into(run_of(half(layers()), steps=0), root / "file")
    scheduled(saved, rank)
    assert_refused(root, saved, r"'scheduler.last_epoch': it is 3 for one stage and 4 for another")


@case()
def two_optimizers_side_by_side_stay_two(root):
    def build(module):
        weights, biases = ([each for each in module.parameters() if each.dim() == dims] for dims in (2, 1))
        return [torch.optim.SGD(weights, momentum=0.9), torch.optim.Adafactor(biases)]

    stepped(*(whole := build(layers())))
    stepped(*(own := build(part := half(layers()))))
    assert_same(
        by_both(root, {"model": stage_of(part), "optimizers": own})["optimizers"], [e.state_dict() for e in whole]
    )
    resume_run(root / "run", target := {"model": stage_of(part := half(layers(1))), "optimizers": build(part)})
    assert_same([each.state_dict() for each in target["optimizers"]], [each.state_dict() for each in own])


@case()
def lists_of_optimizers_and_their_groups_are_divided_by_name(root):
    alone = dist.new_subgroups(1)[0]

    def build(seed, *spans, count=4, group=None):
        """As torchtitan does: for each stage, an optimizer for each pattern. The last layer has no bias."""
        model = layers(seed)
        model[3].bias = None
        parts = {start * count // 4: model[start:stop] for start, stop in spans}
        optimizers = []
        for part in parts.values():
            biases = [each for each in part.parameters() if each.dim() == 1]
            optimizers += [torch.optim.SGD([{"params": biases}], lr=0.5, momentum=0.9)]
            optimizers += [torch.optim.AdamW([{"params": layer.weight} for layer in part])]  # all with one rate
            optimizers += [torch.optim.AdamW([layer.weight for layer in part], lr=0.2)]
        stages = [stage_of(part, index, count, group=group) for index, part in parts.items()] if count > 1 else model
        schedulers = [lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
        return model, {"model": stages, "optimizers": optimizers, "schedulers": schedulers}

    def train(state):
        stepped(*state["optimizers"])
        for scheduler in state["schedulers"]:
            scheduler.step()
        return state

    save_run(root, train(build(0, (rank, rank + 1), (rank + 2, rank + 3))[1]), 1)
    assert len(safeckpt.load(root / "checkpoint-1")["optimizers"]) == 3
    whole, state = build(0, (0, 4), count=1)
    train(train(train(state)))
    for spans, options in (
        ([(rank, rank + 1), (rank + 2, rank + 3)], {}),
        ([(2 * rank, 2 * rank + 2)], {"count": 2}),
        ([(0, 2), (2, 4)], {"count": 2, "group": alone}),
        ([(0, 4)], {"count": 1}),
    ):
        model, state = build(1, *spans, **options)
        resume_run(root, state)
        train(train(state))
        for start, stop in spans:
            assert_same(model[start:stop].state_dict(), whole[start:stop].state_dict())


@case(thorough=[()], skip="needs timm" * (not VISION.exists()))
def milestones_are_not_taken_for_a_list_by_group(root):
    unrun = importlib.util.module_from_spec(importlib.machinery.PathFinder.find_spec("timm", [str(VISION)]))
    with mock.patch.dict(sys.modules, timm=unrun):  # its top would need the compiled part of torchvision
        from timm.scheduler import MultiStepLRScheduler

    def build(part, staged=True):
        optimizer = with_rates_by_layer(part)["optimizer"]
        scheduler = MultiStepLRScheduler(optimizer, [30, 60])
        return {"model": stage_of(part) if staged else part, "optimizer": optimizer, "scheduler": scheduler}

    save_run(root, build(half(layers())), 1)
    assert safeckpt.load(root / "checkpoint-1")["scheduler"] == build(layers(), False)["scheduler"].state_dict()
    resume_run(root, target := build(half(layers())[::-1]))
    assert_same(target["scheduler"].state_dict(), build(half(layers())[::-1])["scheduler"].state_dict())


@case()
def groups_with_one_rate_and_other_schedules_stay_apart(root):
    class Warmup:
        def __init__(self, peak):
            self.peak = peak

        def __call__(self, step):
            return step * self.peak

    def build(part, staged=True):
        optimizer = torch.optim.SGD([{"params": layer.parameters()} for layer in part])
        scheduler = lr_scheduler.LambdaLR(optimizer, [Warmup(int(name)) for name, _ in part.named_children()])
        return {"model": stage_of(part) if staged else part, "optimizer": optimizer, "scheduler": scheduler}

    assert_same(by_both(root, build(half(layers()))), as_saved(build(layers(), False)))


@case()
def tensors_that_are_saved_for_each_rank_resume_only_with_the_same_stages(root):
    def build(part):
        return {"model": stage_of(part), "average": [each.detach() + 1 for each in part.parameters()], "seen": rank}

    save_run(root, saved := build(half(layers())), 1)
    resume_run(root, target := build(half(layers(1))))
    assert_same(target["average"], saved["average"])
    assert not [text for text in logged if "other stages" in text]
    alternate = build(layers(1)[rank::2])
    with pytest.raises(safeckpt.MismatchError, match=r"other stages.*its own 'average'.*leave"):
        resume_run(root, alternate)
    del alternate["average"]
    resume_run(root, alternate)
    assert [text for text in logged if "other stages" in text and "'seen'" in text]


@case()
def a_stage_that_trains_nothing(root):
    def build(seed):
        part = nn.Identity() if rank else layers(seed)
        optimizer = torch.optim.AdamW([{"params": list(part.parameters())}])
        return {"model": stage_of(part), "optimizer": optimizer, "scheduler": lr_scheduler.StepLR(optimizer, 1)}

    saved = scheduled(build(0), 2)
    assert list(by_both(root, saved)["optimizer"]["state"]) == list(range(8))
    resume_run(root / "run", target := build(1))
    assert_same(
        as_saved(target | {"model": target["model"].submod}), as_saved(saved | {"model": saved["model"].submod})
    )
    lacking = {"model": saved["model"], "optimizer": None if rank else saved["optimizer"]}
    assert_refused(root, lacking, r"do not both have their optimizers at 'optimizer'.*'params': \[\]")


@case()
def replicas_of_a_stage(root):
    alone = dist.new_subgroups(1)[0]

    def build(seed):
        model = layers(seed)
        model[1] = WithExtraState({"rank": rank + seed})
        model.register_buffer("table", torch.full((999,), float(seed)))
        model.register_buffer("statistic", torch.full((999,), float(rank + seed)))
        return {"model": stage_of(model, 0, 1, group=alone)}

    save_run(root / "run", saved := build(0), 1)
    assert list(stock_tensors(root / "run/checkpoint-1/state/safeckpt_buffers.rank-1.safetensors")) == [
        "safeckpt:buffers.model..statistic"
    ]
    resume_run(root / "run", target := build(5))
    assert_same(target["model"].submod.state_dict(), (model := saved["model"].submod).state_dict())
    model[2].bias.data[0] += rank
    assert_refused(root, saved, r"'model.2.bias': ranks 0 and 1 have different values")
    model.add_module(f"expert{rank}", nn.Linear(2, 2))
    assert_refused(root, saved, r"hold the same stages, \[0\], and do not both have 'model.expert0.bias")


@case()
def an_optimizer_that_is_spread_over_each_stages_replicas(root):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    alone = dist.new_subgroups(1)[0]

    def build(module):
        return ZeroRedundancyOptimizer(module.parameters(), torch.optim.AdamW, alone)

    state = run_of(half(layers()), build, steps=0)
    if rank:
        stepped(state["optimizer"])
    assert list(by_both(root, state)["optimizer"]["state"]) == [4, 5, 6, 7]


@case()
def mistakes_are_refused(root):
    assert_refused(root, {"model": stage_of(nn.Sequential(*half(layers())))}, r"'model.0.weight': stages 0 and 1 hold")
    assert_refused(root, {"model": stage_of(half(layers()), count=4)}, "no rank has stage 2, 3 of the pipeline")
    state = run_of(half(layers()))
    state["optimizer"].add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    assert_refused(root, state, "steps a parameter that is in no module of the state")

    class Flattening(torch.optim.AdamW):
        def state_dict(self):
            return {f"state.{key}": value for key, value in super().state_dict()["state"].items()}

    assert_refused(root, run_of(half(layers()), lambda part: Flattening(part.parameters())), "not in torch's form")
    with pytest.raises(safeckpt.UnsupportedValueError, match="put the PipelineStage in the state"):
        save_run(root / "modules", {"model": half(layers())}, 1)


@case()
def a_checkpoint_that_does_not_fit_changes_no_stage(root):
    save_run(root, run_of(half(layers())), 1)

    def assert_misfit(state, pattern):
        before = copy.deepcopy(state["model"].submod.state_dict())
        with pytest.raises(safeckpt.MismatchError, match=pattern):
            resume_run(root, state)
        assert_same(state["model"].submod.state_dict(), before)

    assert_misfit(run_of(layers(1)[rank : rank + 1]), "Unexpected in the checkpoint: 'model.2.weight'")
    assert_misfit(run_of(half(layers(1, 13))), r"shape \[12, 12\]")
    longer = half(layers(1))
    if rank:
        longer.add_module("extra", nn.Linear(2, 2))
    assert_misfit(run_of(longer), "Missing from the checkpoint: 'model.extra.weight'")
    assert_misfit(
        run_of(half(layers(1)), lambda part: torch.optim.AdamW(list(part.parameters())[: 4 - rank])),
        "Unexpected in the checkpoint: 'optimizer.state.model.3.bias'",
    )
    report = safeckpt.load_into(stage_of(layers(1)[rank : rank + 1]), root / "checkpoint-1", strict=False)
    assert report.unexpected == ["2.weight", "2.bias", "3.weight", "3.bias"] and not report.missing


@case()
def each_rank_reads_only_its_own_stage_and_all_learn_of_damage(root):
    for step in (1, 2):
        save_run(root, run_of(half(layers(width=300)), steps=step), step)
    read, original = {}, Reader.read

    def counting(self, targets, *arguments, **options):
        name = os.path.basename(self._source.name)
        read[name] = read.get(name, 0) + bytes_needed(self._header.entries, targets)
        return original(self, targets, *arguments, **options)

    with mock.patch.object(Reader, "read", counting):
        assert resume_run(root, run_of(half(layers(1, 300)))) == 2
    own = 2 * 301 * 300 * 4
    shards = {name: size for name, size in read.items() if "pieces" in name}
    assert shards == {f"model.pieces-{rank}.safetensors": own, f"optimizer.pieces-{rank}.safetensors": 2 * own}
    if rank:
        flip(root / "checkpoint-2/state/optimizer.pieces-1.safetensors", -1)
    dist.barrier()
    target = run_of(part := half(layers(1, 300)))
    assert resume_run(root, target) == 1
    assert_same(as_saved(target | {"model": part}), as_saved(run_of(half(layers(width=300)), staged=False)))


@case()
def in_the_background_and_incrementally(root):
    model = layers(width=200)
    model[0].requires_grad_(False), model[2].requires_grad_(False)
    state, written = run_of(half(model), lambda part: torch.optim.SGD(part[1].parameters())), []
    with safeckpt.Checkpointer(root / "run", state, incremental=True, on_commit=written.append) as ckpt:
        for step in range(1, 5):
            stepped(state["optimizer"])
            ckpt.save(step)
    assert rank or written[-1].bytes_written < 0.6 * written[-1].nbytes
    expected = copy.deepcopy(half(model).state_dict())
    safeckpt.save_model(state["model"], root / "model")
    saving = safeckpt.save_async(state["model"], root / "file")
    stepped(state["optimizer"])
    saving.result()
    for path in ("model", "file", "run/checkpoint-4"):
        safeckpt.load_into(stage_of(part := half(layers(1, 200))), root / path)
        assert_same(part.state_dict(), expected)


@case()
def other_tools_checkpoints_of_the_unsplit_model(root):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    whole, expected = run_of(layers(), staged=False), as_saved(run_of(half(layers()), staged=False))
    dcp.save(dict(zip(whole, get_state_dict(*whole.values()), strict=True)), checkpoint_id=root / "dcp")
    safeckpt.load_into(target := run_of(part := half(layers(1)), steps=0), root / "dcp")
    assert_same(unordered(as_saved(target | {"model": part})), unordered(expected))
    torch.save(as_saved(whole), path := root / f"{rank}.pt")
    with pytest.raises(safeckpt.MismatchError, match="saved without its parameters' names"):
        safeckpt.load_into(target, path)


@case(thorough=[()], skip="torch's tracer needs a newer release" * is_older("torch", "2.7"))
def stages_from_the_tracer(root):
    def build(seed):
        traced = pipeline(layers(seed), (torch.ones(2, 12),), split_spec={"2": SplitPoint.BEGINNING})
        stage = traced.build_stage(rank, CPU)
        return {"model": stage, "optimizer": torch.optim.AdamW(stage.submod.parameters())}

    stepped((saved := build(0))["optimizer"])
    save_run(root, saved, 1)
    resume_run(root, target := build(1))
    assert_same(dict(target["model"].submod.state_dict()), dict(saved["model"].submod.state_dict()))
    resume_run(root, whole := run_of(layers(1), steps=0, staged=False))
    assert_same(as_saved(whole), as_saved(run_of(layers(), staged=False)))


@case(thorough=["Llama", "Mixtral"], skip="transformers 4 does not say what it ties" * is_older("transformers", "5"))
def a_transformers_model_from_the_hub_and_back(root, family):
    from transformers import AutoModelForCausalLM

    def build():
        return tiny(f"{family}ForCausalLM", num_hidden_layers=2, tie_word_embeddings=True)

    original, part = build(), build()
    if rank == 0:
        original.save_pretrained(root / "hub")
    dist.barrier()
    original = AutoModelForCausalLM.from_pretrained(root / "hub")
    part.model.layers = nn.ModuleDict({str(rank): part.model.layers[rank]})
    if rank:
        part.model.embed_tokens = None
    else:
        part.model.norm = part.lm_head = None
    for parameter in part.parameters():
        parameter.data.zero_()
    del logged[:]
    safeckpt.load_into(stage := stage_of(part), root / "hub")
    safeckpt.save(stage, f"{root}/saved/")
    save_run(root / "run", {"model": stage}, 1)
    assert not logged, logged
    if rank == 0:
        safeckpt.export(root / "run/checkpoint-1", root / "exported")
        keys = {name: set(stock_tensors(root / name / "model.safetensors")) for name in ("hub", "saved", "exported")}
        assert keys["exported"] == keys["hub"] and "lm_head.weight" not in keys["saved"]
        for name in ("saved", "exported"):
            assert_same(AutoModelForCausalLM.from_pretrained(root / name).state_dict(), original.state_dict())


if __name__ == "__main__":
    run_cases()
