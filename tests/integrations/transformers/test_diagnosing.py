import pytest
import torch

from safeckpt.diagnostics import memory
from tests.support.trainers import Plain, gpt2, trained, trainer


def test_a_healthy_run_is_silent_though_its_model_starts_in_eval_mode(tmp_path, caplog):
    trained(tmp_path, lambda: gpt2().eval(), max_steps=2)
    assert not [record for record in caplog.records if record.name == "safeckpt"]


def test_each_finding_is_logged_once(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(memory, "_NOTABLE_BYTES", 1000)
    monkeypatch.setattr(memory, "capacity_of", lambda *_: 1000)
    made = trainer(tmp_path, gpt2, max_steps=3)
    made.args._n_gpu, made._train_batch_size = 2, 8
    made.model.register_buffer("column", torch.rand(3, 3)[:, 0])
    made.train()
    told = [record.getMessage() for record in caplog.records if record.name == "safeckpt"]
    assert [line.partition(":")[0] for line in told] == ["non-contiguous", "memory-budget", "data-parallel-gather"]
    assert "GPU 0: 8 x 6 x " in told[2] and "torchrun --nproc-per-node 2" in told[2]


class Hungry(Plain):
    most = 4

    def forward(self, input_ids, labels):
        if len(input_ids) > self.most:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return super().forward(input_ids, labels)


def test_an_out_of_memory_error_gets_the_diagnosis(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_NOTABLE_BYTES", 1000)
    made = trainer(tmp_path, Hungry)
    made.args._n_gpu, made._train_batch_size = 2, 8
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\. Tried") as caught:
        made.train()
    assert "8 x 6 x 32 float32 logits" in str(caught.value) and "for a batch of 4: weights" in str(caught.value)
    monkeypatch.setattr(Hungry, "most", 0)
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)could not be measured.*before any activations"):
        trained(tmp_path, Hungry)


def test_an_evaluation_gets_advice_of_its_own(tmp_path):
    with pytest.raises(torch.OutOfMemoryError, match="per_device_eval_batch_size"):
        trained(tmp_path, Hungry, eval_strategy="steps", eval_steps=1, per_device_eval_batch_size=8)


def test_other_errors_are_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(Plain, "forward", lambda self, input_ids, labels: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError) as caught:
        trained(tmp_path)
    assert "diagnosis" not in str(caught.value)
