"""A resumed Trainer, Accelerator or Lightning run equals an unbroken one, bit for bit."""

import logging
import warnings

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.gpu.harness import check, skip_unless
from tests.gpu.loops import network
from tests.support.compare import assert_same

ROWS = list(torch.randn(24, 64, generator=torch.Generator().manual_seed(0)))


def forget_accelerates_state():
    """It keeps one device and one precision for a process."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


@check("fp32", "bf16", "fp16", needs=["transformers", "accelerate"])
def the_trainer_resumes_exactly(folder, device, precision):
    import transformers

    from safeckpt.integrations.transformers import SafeCheckpointCallback

    skip_unless(device.type == "cuda" or precision != "fp16", "needs a GPU")
    transformers.logging.set_verbosity_error()
    torch.use_deterministic_algorithms(True, warn_only=True)  # full_determinism would also make every launch block
    tokens = torch.randint(32, (24, 8))

    def train(seed, resume):
        forget_accelerates_state()
        torch.manual_seed(seed)
        config = transformers.GPT2Config(vocab_size=32, n_embd=32, n_layer=2, n_head=2, attn_implementation="eager")
        arguments = transformers.TrainingArguments(
            str(folder / str(seed)),
            per_device_train_batch_size=4,
            max_steps=10,
            save_steps=4,
            learning_rate=0.01,
            use_cpu=device.type == "cpu",
            report_to=[],
            disable_tqdm=True,
            **{precision: True} if precision != "fp32" else {},
        )
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config),
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
            callbacks=[SafeCheckpointCallback(background=precision == "bf16")],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume_from_checkpoint=resume)
        assert trainer.model.device.type == device.type
        return trainer.model.state_dict()

    assert_same(train(0, None), train(1, str(folder / "0" / "checkpoint-4")))


@check(needs=["accelerate"])
def accelerate_resumes_exactly(folder, device):
    from accelerate import Accelerator

    from safeckpt.integrations.accelerate import SafeCheckpointPlugin

    def train(seed, resume):
        forget_accelerates_state()
        torch.manual_seed(seed)
        accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="fp16")
        plugin, model = SafeCheckpointPlugin(background=True).attach(accelerator), network("cpu")
        things = model, torch.optim.AdamW(model.parameters()), DataLoader(ROWS, 4, shuffle=True)
        model, optimizer, loader = accelerator.prepare(*things)
        if resume:
            accelerator.load_state(folder / "saved")
        for number, batch in enumerate(loader):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            if number == 2 and not resume:
                accelerator.save_state(folder / "saved")
        plugin.detach()
        assert accelerator.device.type == device.type
        return model.state_dict()

    assert_same(train(0, False), train(1, True))


@check("16-mixed", "bf16-true", needs=["lightning"])
def lightning_resumes_exactly(folder, device, precision):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from safeckpt.integrations.lightning import SafeCheckpointCallback, SafeCheckpointIO

    skip_unless(device.type == "cuda" or precision != "16-mixed", "needs a GPU")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(64, 8), nn.Dropout(0.3), nn.Linear(8, 1))

        def training_step(self, batch):
            return self.layers(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    def fit(seed, resume):
        torch.manual_seed(seed)
        saving = ModelCheckpoint(folder / str(seed), "{step}", every_n_train_steps=4, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        ours = {"plugins": [SafeCheckpointIO()], "callbacks": [saving, SafeCheckpointCallback()]}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            trainer = lightning.Trainer(
                accelerator=device.type, devices=1, precision=precision, max_epochs=2, **quiet | ours
            )
            trainer.fit(model := Net(), DataLoader(ROWS, 4, shuffle=True), ckpt_path=resume)
        return model.state_dict()

    assert_same(fit(0, None), fit(1, folder / "0" / "step=4.ckpt"))
