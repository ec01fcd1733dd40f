import signal

import pytest

from tests.support.compare import assert_same
from tests.support.runs import steps_in
from tests.support.trainers import IS_VERSION_4, on, trained, weights

pytestmark = pytest.mark.skipif(IS_VERSION_4, reason="transformers 4 has no JIT checkpoint")


@pytest.mark.parametrize(
    ("event", "at", "saved"), [("on_step_begin", 2, 3), ("on_substep_end", 1, 2), ("on_step_begin", 3, 4)]
)
@pytest.mark.parametrize("background", [False, True])
def test_sigterm_saves_at_the_end_of_the_step(tmp_path, event, at, saved, background):
    settings = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "background": background}
    before = signal.getsignal(signal.SIGTERM)
    stop = on(event, lambda step: step == at and signal.raise_signal(signal.SIGTERM))
    assert trained(tmp_path, callbacks=[stop], enable_jit_checkpoint=True, **settings).state.global_step == saved
    assert steps_in(tmp_path) == [saved] and signal.getsignal(signal.SIGTERM) == before
    assert not list(tmp_path.rglob("*incomplete*"))
    assert_same(
        weights(trained(tmp_path, resume=True, seed=1, **settings)), weights(trained(tmp_path / "a", **settings))
    )


def test_it_is_not_cleared_away_for_the_best(tmp_path):
    stop = on("on_step_begin", lambda step: step == 5 and signal.raise_signal(signal.SIGTERM))
    best = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True, "save_total_limit": 1}
    made = trained(tmp_path, callbacks=[stop], enable_jit_checkpoint=True, **best)
    assert steps_in(tmp_path) == [4, 6] and made.args.save_total_limit == 1
