"""Fails when a private name of another library moves. The marks that FSDP and DeepSpeed put on
parameters exist only on real ranks, so the scripts in tests/ranks check those."""

import contextlib
import importlib
import inspect
import io
import multiprocessing
import os
import pickle
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader

from safeckpt.core import internals
from safeckpt.core.internals import groups, libraries, offloading, pipelining, processes, quantized
from tests.support.models import tiny
from tests.support.versions import is_older

CLASSES = [*internals.WRAPPERS, internals.DTENSOR, internals.SHARDED_TENSOR, internals.FAKE_TENSOR]
CLASSES += [internals.ZERO_OPTIMIZER, internals.PRETRAINED_MODEL, internals.PEFT_MODEL, internals.HUB_MIXIN]
CLASSES += [internals.STATEFUL_LOADER, internals.FSDP2, internals.DEEPSPEED_OPTIMIZER]
CLASSES += [internals.ACCELERATED_OPTIMIZER, internals.REDUNDANCY_OPTIMIZER, offloading.PREFIXED, offloading.LOADER]
CLASSES += [internals.NODES_LOADER, quantized.FOUR_BIT, quantized.EIGHT_BIT, quantized.QUANT_STATE]
CLASSES += [quantized.BITSANDBYTES_OPTIMIZER, quantized.TORCHAO_OPTIMIZER, pipelining.STAGE]


@pytest.mark.parametrize(("module", "name"), CLASSES)
def test_classes_are_where_we_look(module, name):
    pytest.importorskip(module.partition(".")[0])
    importlib.import_module(module)
    assert isinstance(internals.imported(module, name), type)


def test_module_internals():
    norm = nn.BatchNorm1d(2, affine=False)
    model = nn.Sequential(norm, norm)
    assert list(internals.children(model)) == ["0", "1"]
    assert list(internals.own_tensors(norm)) == ["running_mean", "running_var", "num_batches_tracked"]
    norm.register_buffer("cache", torch.zeros(1), persistent=False)
    assert list(internals.persistent_buffers(norm)) == list(norm.state_dict())
    assert internals.module_versions(model.state_dict())["0"] == {"version": 2}
    assert len(internals.with_children(model, {"0": norm})) == 1 and len(model) == 2


def test_tensor_internals():
    indices, values = internals.coo_parts(torch.sparse_coo_tensor([[1, 1]], [2, 3], check_invariants=True))
    assert (indices.tolist(), values.tolist()) == ([[1, 1]], [2, 3])
    assert internals.empty_quantized([1], torch.qint8, torch.device("cpu"), scale=0.5, zero_point=0).q_scale() == 0.5


def test_load_hook_internals():
    model = nn.Linear(1, 1)
    assert internals.has_load_hooks(model) == (False, False)
    assert internals.has_load_hooks(nn.BatchNorm1d(1)) == (True, False)
    model.register_load_state_dict_pre_hook(lambda *_: None)
    model.register_load_state_dict_post_hook(lambda *_: None)
    assert internals.has_load_hooks(model) == (True, True)


@pytest.mark.parametrize("method", ["state_dict", "load_state_dict"])
@pytest.mark.parametrize("when", ["pre", "post"])
def test_optimizer_hook_internals(method, when):
    optimizer = torch.optim.SGD([torch.ones(1)])
    assert not internals.has_state_hooks(optimizer)
    getattr(optimizer, f"register_{method}_{when}_hook")(print)
    assert internals.has_state_hooks(optimizer)


def test_the_marks_on_paged_tensors_are_those_that_bitsandbytes_sets():
    source = inspect.getsource(pytest.importorskip("bitsandbytes.functional").get_paged)
    assert internals.lasting_attributes(dict.fromkeys([*re.findall(r"out\.(\w+) =", source), "own"])) == {"own": None}


def test_restricted_loader_internals():
    assert internals.forbidden_globals(io.BytesIO(pickle.dumps([print, torch.Size], 2)), 1) == {"builtins.print"}


def test_transformers_internals():
    model = tiny("GPT2Model")
    assert (
        libraries.ignorable_keys(model) == ([], [])
        if is_older("transformers", "5")
        else "attn.bias" in libraries.ignorable_keys(model)[1]
    )
    assert not libraries.has_remote_code(model) and not libraries.has_own_adapters(model)
    model.add_adapter(pytest.importorskip("peft").LoraConfig(fan_in_fan_out=True))
    assert libraries.has_own_adapters(model)


def test_omegaconf_internals():
    config = OmegaConf.create({"a": {"b": 1}})
    OmegaConf.set_struct(config.a, True)
    assert libraries.config_root(config.a) is config
    assert list(libraries.config_parts(config)) == [((), config, {}), (("a",), config.a, {"struct": True})]


def test_pipeline_internals(tmp_path, monkeypatch):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        stage, seen = PipelineStage(model := nn.Linear(2, 2), 0, 1, torch.device("cpu")), []
        model.register_forward_hook(lambda *_: seen.append("forward"))

        @contextlib.contextmanager
        def watching():
            seen.append("enter")
            yield
            seen.append("exit")

        schedule = ScheduleGPipe(stage, 1)
        for _ in range(2):
            pipelining.around_shape_inference(stage, watching)
            schedule.step(torch.ones(1, 2))
        assert seen == ["enter", "forward", "exit", "forward", "forward"]
    finally:
        dist.destroy_process_group()


def test_scheduler_internals():
    optimizer, schedulers = torch.optim.SGD([torch.ones(1)]), torch.optim.lr_scheduler
    state = schedulers.SequentialLR(optimizer, [schedulers.StepLR(optimizer, 1) for _ in range(2)], [5]).state_dict()
    assert len(internals.inner_schedulers(state)) == 2
    for scheduler in (
        schedulers.LambdaLR(optimizer, lambda step: step),
        schedulers.ReduceLROnPlateau(optimizer),
        schedulers.CyclicLR(optimizer, 0.1, 0.2),
        schedulers.CosineAnnealingWarmRestarts(optimizer, 5),
    ):
        assert {key for key, each in scheduler.state_dict().items() if type(each) is list} <= {
            *internals.LISTS_BY_GROUP
        }


def test_process_group_internals(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        groups.default_store().set("key", "value")
        assert groups.default_store().check(["key"])
    finally:
        dist.destroy_process_group()


def test_hooks_into_the_life_of_a_worker(tmp_path):
    def child():
        processes.when_loader_worker_starts(lambda: (tmp_path / f"started-{os.getppid()}").touch())
        processes.before_children_are_joined((tmp_path / "ending").touch)
        list(DataLoader(range(2), num_workers=1))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert sorted(os.listdir(tmp_path)) == ["ending", f"started-{process.pid}"]


def test_the_call_that_frees_pinned_memory():
    """A build for the CPU has only the declaration of the private one."""
    declared = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    assert (
        hasattr(torch.accelerator, "empty_host_cache")
        or "def _host_emptyCache(" in declared
        or is_older("torch", "2.7")
    )
