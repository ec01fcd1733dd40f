"""Lightning under DDP, FSDP, its model-parallel strategy and DeepSpeed."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist

import safeckpt
from tests.support.cases import case, count, folder, logged, rank, run_cases
from tests.support.compare import assert_same
from tests.support.files import flip
from tests.support.lightnings import Net, fit, lightning
from tests.support.old_torch import let_fsdp2_step_on_a_cpu
from tests.support.sharded import weights_of

let_fsdp2_step_on_a_cpu()
strategies = lightning.pytorch.strategies


class Plain(Net):
    """With no buffers, which differ between ranks."""

    on_train_epoch_start = on_train_epoch_end = on_validation_epoch_end = on_train_batch_end = lambda *_: None

    def loss(self, batch):
        return self.layers(batch).square().mean()


class Sharded(Plain):
    def configure_model(self):
        if self._trainer is not None:
            torch.distributed.fsdp.fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])


@contextlib.contextmanager
def on_cpu(kind):
    """Lightning allows these strategies only on GPUs. The engines themselves are real."""
    connector = lightning.pytorch.trainer.connectors.accelerator_connector._AcceleratorConnector
    with contextlib.ExitStack() as held:
        held.enter_context(mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="test", GROUP_RANK="0"))
        held.enter_context(mock.patch.object(connector, "_check_strategy_and_fallback"))
        if kind.startswith("zero"):
            import deepspeed

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
            held.enter_context(
                mock.patch.object(
                    strategies.deepspeed, "CUDAAccelerator", lightning.pytorch.accelerators.CPUAccelerator
                )
            )
            held.enter_context(
                mock.patch.object(strategies.DeepSpeedStrategy, "_get_process_group_backend", lambda _: "gloo")
            )
            held.enter_context(mock.patch.object(strategies.deepspeed, "_validate_device_index_selection"))
            start = deepspeed.initialize
            held.enter_context(mock.patch.object(deepspeed, "initialize", lambda args, **rest: start(**rest)))
        if kind.startswith("fsdp"):  # which crashes on a CPU if it is to offload to one
            for name in ("ShardedStateDictConfig", "FullStateDictConfig"):
                config = getattr(torch.distributed.fsdp.api, name)
                held.enter_context(
                    mock.patch.object(config, "offload_to_cpu", property(lambda _: False, lambda *_: None))
                )
            # It gathers each moment into one buffer, and counts on the move to the CPU to copy that.
            held.enter_context(mock.patch.object(torch.Tensor, "cpu", lambda tensor: tensor.clone()))
            whole = torch.distributed.fsdp.FullyShardedDataParallel.__init__
            held.enter_context(
                mock.patch.object(
                    torch.distributed.fsdp.FullyShardedDataParallel,
                    "__init__",
                    lambda self, *args, **kwargs: whole(self, *args, **kwargs | {"device_id": torch.device("cpu")}),
                )
            )
        yield


def strategy_of(kind):
    if kind.startswith("fsdp"):
        return strategies.FSDPStrategy(state_dict_type=kind[5:])
    if kind.startswith("zero"):
        zero = {"stage": int(kind[4]), "stage3_param_persistence_threshold": 0}
        config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True, "train_micro_batch_size_per_gpu": 4}
        return strategies.DeepSpeedStrategy(config=config)
    return strategies.ModelParallelStrategy(count, 1) if kind == "parallel" else "ddp"


def trained(root, kind, **settings):
    with on_cpu(kind):
        model = Sharded if kind == "parallel" else Plain
        return fit(root, model=model, strategy=strategy_of(kind), devices=count, **settings)


def last_of(root):
    dist.barrier()
    path = max(root.iterdir(), key=lambda path: int(path.stem[5:]) if path.suffix == ".ckpt" else -1)
    assert safeckpt.verify(path).unchecked == []
    return path.name, Plain.load_from_checkpoint(path).state_dict()


KINDS = ("ddp", "fsdp-sharded", "fsdp-full", "parallel", "zero2", "zero3")


@case(*KINDS)
def resumes_exactly(kind):
    root = folder / kind
    trained(root / "unbroken", kind)
    assert (root / "unbroken/step=4.ckpt").is_dir() == (kind not in ("ddp", "fsdp-full"))
    for step in (3, 4):
        trained(root / str(step), kind, seed=1, resume=root / f"unbroken/step={step}.ckpt")
        assert_same(last_of(root / str(step)), last_of(root / "unbroken"))


@case("ddp", ranks=3)
def adds_gradients_in_the_same_order(root, kind):
    trained(root / "unbroken", kind)
    trained(root / "resumed", kind, seed=1, resume=root / "unbroken/step=3.ckpt")
    assert_same(last_of(root / "resumed"), last_of(root / "unbroken"))


@case("ddp", "fsdp-sharded", "zero3", ranks=3)
def goes_on_from_two_ranks(root, kind):
    assert trained(root, kind, resume=folder / "zero2/unbroken/step=3.ckpt").global_step > 3
    assert rank or any("the state of 2 ranks" in line for line in logged)


@case("ddp", "fsdp-sharded", "zero3")
def falls_back_past_damage_and_rotates(root, kind):
    trained(root, kind, max_steps=5)
    dist.barrier()
    if not rank:
        newest = root / "step=5.ckpt"
        flip(max(newest.rglob("*.safetensors"), key=os.path.getsize) if newest.is_dir() else newest, -1)
        (root / "old").mkdir()
    dist.barrier()
    trained(root, kind, seed=1, resume=True, saving={"every_n_train_steps": 3, "save_top_k": 1})
    assert rank or any("step=4.ckpt is the newest valid" in line for line in logged)
    assert_same(last_of(root), last_of(folder / kind / "unbroken"))
    assert not (root / "step=6.ckpt").exists()


@case("fsdp-sharded", "zero3")
def validates_from_a_folder(kind):
    with on_cpu(kind):
        settings = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "devices": count}
        trainer, path = (
            lightning.Trainer(strategy=strategy_of(kind), **settings),
            folder / kind / "unbroken/step=4.ckpt",
        )
        rows, scores = torch.ones(8, 4), []
        model = Plain()
        model.validation_step = lambda batch: scores.append(model.loss(batch))
        trainer.validate(model, torch.utils.data.DataLoader(rows, 4), ckpt_path=path, verbose=False)
    assert torch.equal(scores[0], Plain.load_from_checkpoint(path).eval().loss(rows[:4]))


@case("fsdp-sharded", "parallel", "zero2", "zero3")
def a_stock_folder_loads(root, kind):
    expected = weights_of(trained(root, kind, safe=False, max_epochs=1).strategy.model)
    dist.barrier()
    path, model = max(root.iterdir()), Plain()
    assert path.is_dir() and safeckpt.verify(path).ok and safeckpt.inspect(path).step == 3
    optimizer = torch.optim.AdamW(model.parameters())
    weights, moments = ("state_dict" if kind == "parallel" else "model"), ("optimizer" + "_0" * ("zero" not in kind))
    safeckpt.load_into({weights: model, moments: optimizer}, path)
    assert_same(weights_of(model), expected)
    assert_same(weights_of(Plain.load_from_checkpoint(path)), expected)
    assert {int(each["step"]) for each in optimizer.state.values()} == {3}


if __name__ == "__main__":
    run_cases()
