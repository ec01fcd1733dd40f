import pytest
import torch

import safeckpt
from tests.support import hub
from tests.support.compare import assert_same
from tests.support.incremental import UNCHANGED, copies_in
from tests.support.processes import python, run
from tests.support.trainers import assert_resumes, mostly_frozen_gpt2, trained, transformers, weights


def assert_opens(folder, expected):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert_same(weights(model), expected)


@pytest.mark.parametrize("background", [False, True])
def test_the_trainer_shares_and_resumes_exactly(tmp_path, background):
    unbroken = assert_resumes(tmp_path, [12], mostly_frozen_gpt2, incremental=True, background=background)
    assert copies_in(tmp_path / "unbroken") == [[4, 12, 18], [8, 16]]
    assert_opens(last := tmp_path / "unbroken" / "checkpoint-18", weights(unbroken))
    safeckpt.export(last, tmp_path / "exported")
    assert_opens(tmp_path / "exported", weights(unbroken))
    safeckpt.convert(tmp_path / "unbroken" / "checkpoint-12", tmp_path / "checkpoint-12", layout="stock")
    stock = trained(tmp_path / "stock", mostly_frozen_gpt2, safe=False, seed=1, resume=tmp_path / "checkpoint-12")
    assert torch.equal(*(weights(each)["transformer.wte.weight"] for each in (stock, unbroken)))


def test_the_best_model_is_loaded_and_kept_apart_from_the_newest(tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 4, "greater_is_better": True}
    made = trained(tmp_path, mostly_frozen_gpt2, incremental=True, save_total_limit=2, max_steps=16, **best)
    assert copies_in(tmp_path) == [[made.state.best_global_step], [16]]
    assert_opens(made.state.best_model_checkpoint, weights(made))


def test_safeckpt_run_switches_it_on_and_the_hub_gets_whole_weights(tmp_path):
    code = """
        import sys
        from tests.support.trainers import mostly_frozen_gpt2, trained
        hub = {"push_to_hub": True, "hub_model_id": "me/run", "hub_token": "hf_secret", "hub_always_push": True}
        trained(sys.argv[1], mostly_frozen_gpt2, safe=False, max_steps=12, **hub)
    """
    command = python(code, tmp_path / "run")
    with hub.serving(tmp_path / "hub") as (address, _):
        variables = {"HF_ENDPOINT": address, "HF_HUB_DISABLE_XET": "1", "HF_HOME": str(tmp_path / "home")}
        run([command[0], "-m", "safeckpt", "run", "--incremental", *command], **variables)
    assert copies_in(tmp_path / "run") == [[4, 12], [8]] and not (tmp_path / "hub" / UNCHANGED).exists()
    last = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "checkpoint-12")
    assert_opens(tmp_path / "hub", weights(last))
