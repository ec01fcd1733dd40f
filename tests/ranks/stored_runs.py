"""Run on two ranks: sharded state in a store."""

import json
import os
from unittest import mock

import pytest

import safeckpt
from safeckpt.storage.remote.s3 import S3Store
from tests.support.cases import case, rank, run_cases
from tests.support.compare import assert_same
from tests.support.sharded import resume_run, save_run, state_under, take_steps, weights_of, whole


def in_the_store():
    return os.environ["RUN_URL"], {"storage_options": json.loads(os.environ["RUN_OPTIONS"])}


@case()
def a_run_outlives_one_ranks_failure():
    url, given = in_the_store()
    state = take_steps(state_under("fsdp2"), 2)
    for step in (1, 2):
        save_run(f"{url}/fsdp2", state, step, keep_last=1, **given)
    with (
        pytest.raises(OSError, match="denied" if rank else "On rank 1: denied"),
        mock.patch.object(S3Store, "upload", side_effect=PermissionError(13, "denied"))
        if rank
        else mock.patch.dict({}),
    ):
        save_run(f"{url}/fsdp2", state, 3, keep_last=1, **given)
    unbroken, other = whole(take_steps(state, 2)), state_under("fsdp2", seed=1)
    assert resume_run(f"{url}/fsdp2", other, **given) == 2
    assert_same(whole(take_steps(other, 2)), unbroken)


@case()
def weights_are_gathered_and_resharded():
    url, given = in_the_store()
    state = take_steps(state_under("fsdp2"), 2)
    safeckpt.save(state["model"], f"{url}/weights", max_shard_size=600, **given)
    safeckpt.load_into(model := state_under("fsdp1", seed=2)["model"], f"{url}/weights", **given)
    assert_same(weights_of(model)["mlp.0.weight"], weights_of(state["model"])["mlp.0.weight"])


@case()
def ranks_with_different_roots_are_refused():
    url, given = in_the_store()
    state = take_steps(state_under("fsdp2"), 2)
    with pytest.raises(safeckpt.CheckpointError, match="Give every rank the same root"):
        save_run(f"{url}/rank-{rank}", state, 1, timeout=4, **given)


if __name__ == "__main__":
    run_cases()
