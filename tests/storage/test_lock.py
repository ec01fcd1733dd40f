"""A writer that has lost its lock changes nothing more."""

import os

import pytest
import torch

import safeckpt
from safeckpt.tensorio.write import flat_file
from tests.support.runs import resumed, save_steps, small_state, steps_in


@pytest.mark.parametrize("shard_size", [None, 64])
def test_a_stalled_writer_spares_its_successors_weights(bucket, monkeypatch, shard_size):
    def save(value):
        state = {name: torch.full((16,), value) for name in "abc"}
        safeckpt.save(state, bucket / "weights/", max_shard_size=shard_size, storage_options=bucket.options)

    def stall(*arguments, real=flat_file.write_file):
        monkeypatch.setattr(flat_file, "write_file", real)
        bucket.delete("weights/.safeckpt.lock")  # as when its lease has run out
        save(2.0)
        real(*arguments)

    monkeypatch.setattr(flat_file, "write_file", stall)
    with pytest.raises(safeckpt.CheckpointError, match="another run has taken it over"):
        save(1.0)
    loaded = safeckpt.load(bucket / "weights", storage_options=bucket.options)
    assert torch.cat(list(loaded.values())).unique().tolist() == [2.0]


def test_a_run_whose_folder_another_has_taken_deletes_nothing(tmp_path):
    with safeckpt.Checkpointer(tmp_path, small_state(), keep_last=1, background=False) as old:
        old.save(1)
        os.unlink(tmp_path / ".safeckpt-run.lock")
        with safeckpt.Checkpointer(tmp_path, small_state(), background=False) as new:
            new.save(2)
            with pytest.raises(safeckpt.CheckpointError, match="another run has taken it over"):
                old.save(3)
            old.close()
            new.save(4)
    assert steps_in(tmp_path) == [1, 2, 4]


def test_a_lock_file_that_was_purged_is_taken_again(tmp_path):
    with safeckpt.Checkpointer(tmp_path, small_state(7), background=False) as ckpt:
        os.unlink(tmp_path / ".safeckpt-run.lock")
        ckpt.save(1)
        with pytest.raises(safeckpt.CheckpointError, match="another run in this process is using it"):
            save_steps(tmp_path, [2])
    assert resumed(tmp_path) == (1, 7) and os.listdir(tmp_path) == ["checkpoint-1"]


def test_a_weights_folder_is_locked_without_a_byte_of_room(tmp_path, monkeypatch):
    """So that a killed save's shards can be removed from a full disk."""
    sizes = []

    def write(*arguments, real=flat_file.write_file):
        sizes.append((tmp_path / ".safeckpt.lock").stat().st_size)
        real(*arguments)

    monkeypatch.setattr(flat_file, "write_file", write)
    safeckpt.save({"a": torch.ones(1)}, tmp_path)
    assert sizes == [0] and os.listdir(tmp_path) == ["model.safetensors"]
