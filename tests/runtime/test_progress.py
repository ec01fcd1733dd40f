import io
import sys

import pytest
import torch

import safeckpt
from safeckpt.runtime import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def all_calls(tmp_path, **options):
    state = {"a": torch.zeros(1000), "b": torch.zeros(1000)}
    safeckpt.save(state, tmp_path / "shards", max_shard_size=4000, **options)
    safeckpt.load(tmp_path / "shards", **options)
    safeckpt.load_into(state, tmp_path / "shards", **options)
    with safeckpt.Checkpointer(tmp_path / "run", state, background=False, **options) as ckpt:
        ckpt.save(1)
        ckpt.resume()
    safeckpt.latest(tmp_path / "run", **options)


def test_a_bar_that_is_asked_for_runs_to_its_end(tmp_path, capsys):
    all_calls(tmp_path, progress=True)
    ends = [line.rpartition("\r")[2].partition("|")[0] for line in capsys.readouterr().err.split("\n")[:-1]]
    titles = ["Saving shards", "Loading shards", "Loading shards"]
    titles += [f"{verb} checkpoint-1" for verb in ("Saving", "Loading", "Checking")]
    assert ends == [f"{title}: 100%" for title in titles]


@pytest.mark.parametrize(
    ("stream", "long", "rank", "wanted", "seen"),
    [
        (Terminal, True, "0", None, True),
        (Terminal, False, "0", None, False),
        (Terminal, True, "1", None, False),
        (Terminal, True, "0", False, False),
        (io.StringIO, True, "0", None, False),
    ],
)
def test_by_default_only_long_work_in_rank_0s_terminal_shows(tmp_path, monkeypatch, stream, long, rank, wanted, seen):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "_LONG_SECONDS", 0 if long else 1000)
    monkeypatch.setenv("RANK", rank)
    all_calls(tmp_path, progress=wanted)
    assert bool(sys.stderr.getvalue().strip()) == seen
