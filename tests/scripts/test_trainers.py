"""TRL's trainers, and data from `datasets`."""

import pytest
import torch

from tests.support.compare import assert_same

pytestmark = [pytest.mark.scripts, pytest.mark.filterwarnings("ignore")]


def length_reward(completions, **_):
    return [float(len(text)) for text in completions]


GENERATING = {"num_generations": 2, "max_completion_length": 4, "steps_per_generation": 2, "num_iterations": 2}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 2}
KINDS = {
    "SFT": ("SFT", ["text"], {"max_length": 16}),
    "DPO": ("DPO", ["prompt", "chosen", "rejected"], SYNCED | {"max_length": 16}),
    "GRPO": ("GRPO", ["prompt"], GENERATING | SYNCED | {"beta": 0.1}),
    "GRPO with its own file": ("GRPO", ["prompt"], GENERATING | {"use_adaptive_entropy": True, "entropy_coef": 0.01}),
    "RLOO": ("RLOO", ["prompt"], GENERATING),
}


@pytest.mark.parametrize("kind", KINDS)
def test_trl_resumes_exactly(tmp_path, language_model, kind, caplog):
    import datasets
    import trl

    from tests.support.texts import rows
    from tests.support.trainers import SafeCheckpointCallback, arguments, weights

    name, columns, settings = KINDS[kind]

    def trained(root, resume=None, safe=True):
        usual = {"max_steps": 10, "save_steps": 3, "bf16": False, "learning_rate": 0.01}
        torch.manual_seed(0)
        trainer = getattr(trl, f"{name}Trainer")(
            language_model,
            args=arguments(root, getattr(trl, f"{name}Config"), **usual | settings),
            train_dataset=datasets.Dataset.from_list(rows(16, *columns)),
            callbacks=[SafeCheckpointCallback(background=True)] * safe,
            **{"reward_funcs": length_reward} if "num_generations" in settings else {},
        )
        trainer.train(resume_from_checkpoint=resume)
        return weights(trainer)

    stock = trained(tmp_path / "stock", safe=False)
    assert_same(trained(tmp_path / "unbroken"), stock)
    for step in (3, 6, 9):
        assert_same(trained(tmp_path / str(step), str(tmp_path / f"unbroken/checkpoint-{step}")), stock)
    assert not [record.message for record in caplog.records if record.name == "safeckpt"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_stream_resumes_exactly(tmp_path, workers, caplog):
    import datasets

    from tests.support.trainers import Rows, assert_resumes

    rows = [{key: value.tolist() for key, value in Rows(noisy=False)[index].items()} for index in range(24)]
    settings = {"max_steps": 16, "save_steps": 2, "dataloader_num_workers": workers}

    class Fresh(pytest.importorskip("transformers").Trainer):
        def __init__(self, **given):
            stream = datasets.Dataset.from_list(rows).to_iterable_dataset(4).shuffle(seed=1, buffer_size=5)
            super().__init__(**given | {"train_dataset": stream})

    assert_resumes(tmp_path, [2, 6, 8, 12, 14], cls=Fresh, **settings)
    assert "not exact" not in caplog.text


def test_an_accelerator_in_a_closure_for_map():
    import datasets

    from tests.support.accelerators import SafeCheckpointPlugin, accelerate

    SafeCheckpointPlugin().attach(accelerator := accelerate.Accelerator(cpu=True))
    accelerator.prepare(torch.nn.Linear(1, 1), torch.utils.data.DataLoader([1, 2]))
    mapped = datasets.Dataset.from_dict({"a": [1, 2]}).map(lambda _: {"rank": accelerator.process_index}, num_proc=2)
    assert list(mapped["rank"]) == [0, 0]
