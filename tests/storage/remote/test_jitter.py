import json
import random

import pytest
import torch

import safeckpt
from tests.support.compare import assert_same
from tests.support.processes import python, run
from tests.support.proxy import first
from tests.support.runs import outcome, train, training_state


@pytest.mark.parametrize("mode", ["legacy", "standard", "adaptive"])
def test_a_retry_leaves_the_global_generator_alone(bucket, proxy, mode):
    proxy.fault, before = first(1, "PUT state", 500), random.getstate()
    options = proxy.options | {"config_kwargs": {"retries": {"mode": mode}}}
    safeckpt.save(torch.ones(2), bucket / "state", storage_options=options)
    assert proxy.fault.hits and random.getstate() == before


def test_a_stores_fault_does_not_change_what_a_run_learns(bucket, proxy, tmp_path):
    train(tmp_path, undisturbed := training_state(), epochs=1)
    proxy.fault = first(1, "PUT checkpoint-2", 503)
    train(bucket / "run", state := training_state(), epochs=1, storage_options=proxy.options)
    assert proxy.fault.hits
    assert_same(outcome(state), outcome(undisturbed))


def test_no_module_that_a_client_loads_is_missed(bucket):
    """Fails when a client starts to draw somewhere new."""
    code = """
        import json, random, sys
        import fsspec.asyn
        from safeckpt.storage import fs
        from safeckpt.storage.locations import resolve
        known = set(sys.modules)
        assert not fs.exists(resolve(sys.argv[1], json.loads(sys.argv[2])))
        for name in set(sys.modules) - known:
            if name.partition(".")[0] not in (*sys.stdlib_module_names, "safeckpt"):
                for value in list(vars(sys.modules[name]).values()):
                    is_method = type(value) in (type(random.random), type(random.shuffle))
                    if value is random or (is_method and value.__self__ is random.random.__self__):
                        print(name)
        print("botocore.retryhandler" in set(sys.modules) - known)
    """
    assert run(python(code, bucket / "none", json.dumps(bucket.options))).split() == ["True"]
