import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import safeckpt
from tests.support.compare import assert_same
from tests.support.trainers import IS_VERSION_4, Plain, SafeCheckpointCallback, on, trained, trainer, weights


def with_average(root, **settings):
    state = {"ema": AveragedModel(Plain(awkward=False)), "seen": 0, "steps": []}

    def update(step):
        state["ema"].update_parameters(made.model)
        state["seen"] += 4
        state["steps"].append(step)

    made = trainer(root, lambda: Plain(awkward=False), state=state, callbacks=[on("on_step_end", update)], **settings)
    return made, state


@pytest.mark.parametrize("background", [False, True])
def test_the_users_state_is_restored_in_place(tmp_path, background):
    made, unbroken = with_average(tmp_path, background=background)
    made.train()
    made, state = with_average(tmp_path / "next", seed=1)
    ema, steps = state["ema"], state["steps"]
    made.train(resume_from_checkpoint=tmp_path / "checkpoint-8")
    assert_same([weights(ema), state["seen"], steps], [weights(unbroken["ema"]), 72, unbroken["steps"]])
    assert_same(dict(safeckpt.load(tmp_path / "checkpoint-18")["ema"]), dict(ema.state_dict()))


def test_state_that_only_one_side_has(tmp_path, caplog):
    with_average(tmp_path / "a", max_steps=4)[0].train()
    trained(tmp_path / "b", lambda: Plain(awkward=False), max_steps=8, resume=tmp_path / "a/checkpoint-4")
    assert "'ema', 'seen', 'steps', which the callback's state lacks" in caplog.text
    with pytest.raises(safeckpt.MismatchError, match=r"(?s)Missing from the checkpoint: 'ema'.*RESUME_AS_IS"):
        with_average(tmp_path / "c")[0].train(resume_from_checkpoint=tmp_path / "b/checkpoint-8")


def test_state_that_cannot_be_saved_is_refused_early(tmp_path):
    with pytest.raises(ValueError, match="'optimizer', which the Trainer's own"):
        SafeCheckpointCallback(state={"optimizer": torch.ones(1)})
    with pytest.raises(safeckpt.UnsupportedValueError, match="'code'"):
        trained(tmp_path, state={"code": print}, save_steps=1000, callbacks=[on("on_epoch_end", pytest.fail)])


@pytest.mark.skipif(IS_VERSION_4, reason="its own layerwise scheduler fails on this torch")
def test_a_layerwise_optimizer_is_warned_of_at_the_start(tmp_path, caplog):
    pytest.importorskip("galore_torch")
    settings = {"optim": "galore_adamw_layerwise", "optim_target_modules": ["head"], "optim_args": "rank=2"}
    trained(tmp_path, lambda: Plain(awkward=False), max_steps=1, **settings)
    assert "use optim='galore_adamw'" in caplog.text
