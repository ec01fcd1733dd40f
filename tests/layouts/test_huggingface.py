import pytest
import torch
from torch import nn

import safeckpt
from tests.support.compare import assert_same
from tests.support.models import Tied, snapshot, tiny, tokens, train


def assert_optimizers_alike(found, expected):
    assert expected.state
    assert_same(found.state_dict()["state"], expected.state_dict()["state"])


def test_a_stock_trainers_checkpoint(tmp_path):
    transformers = pytest.importorskip("transformers")
    data = [{"input_ids": row, "labels": row} for row in tokens(4)]

    def trainer():
        arguments = transformers.TrainingArguments(str(tmp_path), max_steps=2, save_steps=2, use_cpu=True, seed=0)
        return transformers.Trainer(model=tiny("GPT2LMHeadModel"), args=arguments, train_dataset=data)

    saved, fresh = trainer(), trainer()
    saved.train()
    folder = tmp_path / "checkpoint-2"
    assert set(safeckpt.load(folder)) == {"model", "optimizer", "scheduler", "rng_state"}
    fresh.create_optimizer_and_scheduler(2)
    safeckpt.load_into({"model": fresh.model, "optimizer": fresh.optimizer, "scheduler": fresh.lr_scheduler}, folder)
    assert_same(snapshot(fresh.model), snapshot(saved.model))
    assert_optimizers_alike(fresh.optimizer, saved.optimizer)
    assert fresh.lr_scheduler.last_epoch == 2

    for destination in (folder, folder / "model.safetensors"):
        with pytest.raises(safeckpt.CheckpointError, match="would replace the source"):
            safeckpt.convert(folder, destination, entry="optimizer")

    (folder / "optimizer.pt").write_bytes(b"damaged, and not needed for the weights")
    safeckpt.load_into(model := tiny("GPT2LMHeadModel"), folder)
    assert_same(snapshot(model), snapshot(saved.model))
    assert list(safeckpt.load(folder, keys="model.*.wte.weight")["model"]) == ["transformer.wte.weight"]
    assert "optimizer.pt" in safeckpt.verify(folder).problems[0]
    with pytest.raises(FileNotFoundError, match="'checkpoint-2'"):
        safeckpt.load(tmp_path)


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_a_stock_accelerate_folder(tmp_path, safe_serialization):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)

    def run():
        model = Tied()
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "model_1": nn.Linear(1, 1)}

    saved, target = run(), run()
    model, optimizer, _ = accelerator.prepare(*saved.values())
    train(model, optimizer, tokens())
    accelerator.save_state(tmp_path, safe_serialization=safe_serialization)
    assert safeckpt.load_into(target, tmp_path).ignored == ["random_states_0"]
    for key in ("model", "model_1"):
        assert_same(snapshot(target[key]), snapshot(saved[key]))
    assert_optimizers_alike(target["optimizer"], optimizer)
    assert safeckpt.load(tmp_path)["random_states_0"]["numpy_random_seed"][0] == "MT19937"


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, rate=0.1, folder=tmp_path):
            super().__init__()
            self.save_hyperparameters()
            self.net = Tied()

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=self.hparams.rate)

    saved, target, path = Task(), Task(), tmp_path / "last.ckpt"
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.fit(saved, torch.utils.data.DataLoader(tokens(), batch_size=None))
    trainer.save_checkpoint(path)
    assert safeckpt.load(path)["hyper_parameters"] == {"rate": 0.1, "folder": tmp_path}
    safeckpt.load_into(target, path)
    safeckpt.load_into(optimizer := target.configure_optimizers(), path)
    safeckpt.load_into(net := Tied(), path, entry="state_dict.net")
    assert_same([snapshot(target), snapshot(net)], [snapshot(saved), snapshot(saved.net)])
    assert_optimizers_alike(optimizer, trainer.optimizers[0])


def test_a_folder_with_weights_under_another_name(tmp_path):
    torch.save(1, tmp_path / "best.pt")
    assert safeckpt.load(tmp_path) == 1
    torch.save(2, tmp_path / "last.pt")
    with pytest.raises(safeckpt.CheckpointError, match=r"several checkpoints: 'best.pt', 'last.pt'"):
        safeckpt.load(tmp_path)


@pytest.mark.parametrize("size", ["1GB", 200])
def test_another_tools_leftovers_do_not_pass_for_part_of_what_we_saved(tmp_path, size):
    torch.save({"stale": 1}, tmp_path / "optimizer.pt")
    state = {"model": Tied().state_dict(), "optimizer": {"fresh": 2}}
    safeckpt.save(state, tmp_path, max_shard_size=size)
    assert_same(safeckpt.load(tmp_path), state)
