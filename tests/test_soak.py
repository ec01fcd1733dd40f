"""Competing launches of one job under random faults. tests/ranks/competing_runs.py has the checks."""

import json
import sys

import pytest

from tests.support.processes import ROOT, run

pytestmark = pytest.mark.slow


def soak(folder, kind, *store):
    counts = json.loads(run([sys.executable, ROOT / "tests/ranks/competing_runs.py", folder, kind, "0", "200", *store]))
    assert counts["faults"] == 200 and counts["refused"]
    return counts


def test_on_a_disk_a_stalled_run_keeps_its_folder(tmp_path):
    assert "fenced" not in soak(tmp_path, "disk")


def test_where_locks_are_local_to_a_node_a_stalled_run_is_fenced(tmp_path):
    assert soak(tmp_path, "nodes")["fenced"]


def test_in_s3_a_stalled_run_is_fenced(tmp_path, bucket):
    assert soak(tmp_path, "s3", bucket / "top", json.dumps(bucket.options))["fenced"]
