import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeckpt.format.manifest import Manifest
from safeckpt.runs.retention import Retention


def saved(step, loss=None, finite=True):
    return Manifest(step, 1, "", {} if loss is None else {"loss": loss}, [] if finite else ["w"], {}, {})


HISTORY = [saved(1, 5), saved(2, 1), saved(3), saved(4, math.nan), saved(5, 1), saved(6, 9), saved(7, 0, finite=False)]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, {1, 2, 3, 4, 5, 6, 7}),
        ({"keep_last": 1}, {6, 7}),
        ({"keep_last": 3}, {5, 6, 7}),
        ({"keep_every": 2}, {2, 4, 6, 7}),
        ({"keep_best": 1, "metric": "loss"}, {2, 6, 7}),
        ({"keep_best": 2, "metric": "loss", "mode": "max"}, {1, 6, 7}),
        ({"keep_best": 9, "metric": "loss"}, {1, 2, 5, 6, 7}),
        ({"keep_last": 1, "keep_every": 3, "keep_best": 2, "metric": "loss"}, {2, 3, 5, 6, 7}),
    ],
)
def test_what_is_kept(options, kept):
    assert Retention(**options).kept(HISTORY) == kept


counts = st.none() | st.integers(1, 4)


@given(st.lists(st.tuples(st.none() | st.floats(), st.booleans()), min_size=1, max_size=12), counts, counts, counts)
def test_removing_after_each_save_keeps_what_one_look_at_the_end_would(history, last, every, best):
    retention = Retention(last, every, best, best and "loss")
    everything = [saved(step, *facts) for step, facts in enumerate(history, 1)]
    left = []
    for checkpoint in everything:
        kept = retention.kept([*left, checkpoint])
        left = [other for other in (*left, checkpoint) if other.step in kept]
    assert kept == retention.kept(everything)
    assert kept >= {len(history), *[other.step for other in everything if not other.non_finite][-1:]}


@pytest.mark.parametrize(
    ("keep_last", "best", "kept"), [(1, 1, {1, 4}), (2, 1, {1, 4}), (3, 1, {1, 3, 4}), (2, 4, {3, 4})]
)
def test_a_frameworks_best_counts_among_the_last(keep_last, best, kept):
    checkpoints = [Manifest(step, 1, "", {}, [], {}, {}) for step in (1, 2, 3, 4)]
    assert Retention(keep_last, best=best).kept(checkpoints) == kept
