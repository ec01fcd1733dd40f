import math

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import flip, offset_of, stock_tensors
from tests.support.models import Tied
from tests.support.runs import save_steps


@pytest.fixture
def checkpoint(tmp_path):
    blocks = nn.ModuleList(nn.ModuleDict({"up": nn.Linear(4, 8 + n // 40), "norm": nn.LayerNorm(4)}) for n in range(48))
    model = nn.ModuleDict({"tied": Tied(), "blocks": blocks})
    optimizer = torch.optim.AdamW(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    with safeckpt.Checkpointer(tmp_path, {"model": model, "optimizer": optimizer, "best": math.inf}) as ckpt:
        ckpt.save(7, {"loss": 0.25})
    return tmp_path / "checkpoint-7"


def test_inspect_folds_layers_to_fit_a_screen(cli, checkpoint):
    outcome = cli("inspect", checkpoint)
    assert outcome.status == 0 and len(outcome.lines) < 66 < len(cli("inspect", checkpoint, "--all").lines) / 10
    assert outcome.lines[2:4] == ["step 7, loss 0.25", "saved from cpu"]
    for line in (
        "{0..39} 7.68 kB",
        "weight float32 [8, 4] x40 5.12 kB",
        "weight float32 [9, 4] x8 1.15 kB",
        "head.weight float32 [10, 4], tied to model.tied.embed.weight",
        "best inf",
    ):
        assert line in outcome.lines
    assert any(line.startswith("state.{0..") for line in outcome.lines)
    assert "bias float32 [9] 36 B" in cli("inspect", checkpoint, "--entry", "model.blocks.47.up").lines


def test_inspect_as_json(cli, checkpoint):
    found = cli("inspect", checkpoint, "--json").json
    assert (found["step"], found["metrics"], found["ranks"], found["values"]["best"]) == (7, {"loss": 0.25}, 1, "inf")
    assert found["tensors"]["model.blocks.0.up.weight"]["shape"] == [8, 4]


@pytest.mark.parametrize(
    "state",
    [
        {f"tensor{n}": torch.ones(n % 50) for n in range(3000)},
        {f"{n:x}-{n}": torch.ones(1) for n in range(3000)},
        {"a." * 3000: torch.ones(1), "huge": 7**9000, "": [], "1": 1, "01": 2, "1.a": 3},
        torch.ones(2),
        {},
    ],
    ids=["numbered", "unlike", "odd", "bare", "empty"],
)
def test_any_checkpoint_fits(cli, path, state):
    safeckpt.save(state, path)
    outcome = cli("inspect", path)
    assert outcome.status == 0 and 2 < len(outcome.lines) < 68
    assert len(cli("inspect", path, "--json").json["tensors"]) == len(safeckpt.inspect(path).tensors)


def test_verify_names_each_damaged_file_and_tensor(cli, tmp_path):
    safeckpt.save({name: torch.ones(100) for name in "abcd"}, tmp_path / "shards", max_shard_size=400)
    save_file({"w": torch.ones(1)}, tmp_path / "foreign")
    assert cli("verify", tmp_path / "shards")[:2] == (0, f"{tmp_path}/shards: valid\n")
    first, second, _, fourth = sorted((tmp_path / "shards").glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-1])
    flip(second, offset_of(second, "b"))
    fourth.unlink()
    status, out, _ = cli("verify", tmp_path / "shards", tmp_path / "foreign")
    assert status == 1 and f"{first.name}: the file is cut short" in out and f"{second.name}: tensor 'b' fails" in out
    assert f"missing: '{fourth.name}'" in out and "valid, as far as it can be checked\n  it has no checksums" in out
    outcome = cli("verify", tmp_path / "absent", tmp_path / "foreign", "--json")
    assert outcome.status == 2 and [result["ok"] for result in outcome.json["results"]] == [False, True]


def test_latest_prints_the_path_alone(cli, tmp_path):
    assert cli("latest", tmp_path)[:2] == (0, "") and cli("latest", tmp_path, "--json").json == {"path": None}
    save_steps(tmp_path, [1, 2])
    assert cli("latest", tmp_path) == (0, f"{tmp_path}/checkpoint-2\n", "")
    assert cli("latest", tmp_path / "checkpoint-2")[:2] == (2, "")
    flip(tmp_path / "checkpoint-2/model.safetensors", -1)
    status, out, err = cli("latest", tmp_path)
    assert (status, out) == (0, f"{tmp_path}/checkpoint-1\n") and "fails its checksum" in err
    flip(tmp_path / "checkpoint-1/model.safetensors", -1)
    status, out, err = cli("latest", tmp_path)
    assert (status, out, err.count("\n")) == (1, "", 1)


def test_doctor_has_a_line_for_each_checkpoint(cli, tmp_path):
    save_steps(tmp_path, [100, 200, 300])
    assert cli("doctor", tmp_path).status == 0
    flip(tmp_path / "checkpoint-300/model.safetensors", -1)
    assert cli("doctor", tmp_path, "--quick").status == 0
    (tmp_path / "checkpoint-200/state/optimizer.safetensors").unlink()
    outcome = cli("doctor", tmp_path)
    assert outcome.status == 1 and outcome.lines == [
        "checkpoint-300 damaged model.safetensors: tensor 'bias' fails its checksum, so the file is damaged.",
        "checkpoint-200 incomplete state/optimizer.safetensors: the manifest lists this file, and it is missing.",
        "checkpoint-100 valid",
        "",
        f"Resume from {tmp_path}/checkpoint-100",
        "200 steps lost, up to the newest save.",
    ]
    found = cli("doctor", tmp_path, "--json").json
    assert (found["resume_from"], found["steps_lost"]) == (f"{tmp_path}/checkpoint-100", 200)
    assert [each["status"] for each in found["checkpoints"]] == ["damaged", "incomplete", "sound"]


def test_diff(cli, tmp_path, checkpoint):
    a, b, ones = tmp_path / "a", tmp_path / "b", torch.ones(2)
    safeckpt.save({"gone": 1, "shape": ones, "dtype": ones, "near": ones, "far": ones, "nan": ones, "n": 1}, a)
    changed = {"shape": ones[:1], "dtype": ones.half(), "near": ones + 0.5, "far": ones * 9, "nan": ones * math.nan}
    torch.save(changed | {"n": 2, "new": 1}, b)
    assert cli("diff", a, a) == (0, "equal\n", "")
    outcome = cli("diff", a, b)
    assert outcome.status == 1 and outcome.lines[:4] == [f"1 only in {a}", "gone", f"1 only in {b}", "new"]
    assert outcome.lines[5:8] == ["shape shape [2] against [1]", "dtype float32 against float16", "n 1 against 2"]
    assert outcome.lines[9:] == ["nan inf", "far 8", "near 0.5"]
    assert cli("diff", a, b, "--json").json["changed"]["far"]["largest"] == 8
    assert cli("convert", checkpoint, f"{tmp_path}/weights/").status == 0
    assert cli("diff", checkpoint, tmp_path / "weights").status == 1
    assert cli("diff", tmp_path / "weights", checkpoint, "--entry", "model").status == 0


def test_convert_there_and_back(cli, tmp_path):
    weights, source = Tied().state_dict(), tmp_path / "last.ckpt"
    torch.save({"state_dict": {f"net.module.{name}": value for name, value in weights.items()}, "epoch": 3}, source)
    options = "--entry state_dict --strip-prefix module. --strip-prefix net --dtype bfloat16 --max-shard-size 100"
    outcome = cli("convert", source, tmp_path / "shards", *options.split(), "--json")
    assert outcome.status == 0 and len(outcome.json["files"]) > 1
    assert cli("convert", source, tmp_path / "shards").status == 2
    assert cli("convert", tmp_path / "shards", tmp_path / "one").out.startswith("Wrote")
    assert stock_tensors(tmp_path / "one").keys() <= weights.keys()
    assert_same(
        safeckpt.load(tmp_path / "one"), {k: v.bfloat16() if v.is_floating_point() else v for k, v in weights.items()}
    )


def test_credentials_in_a_state_are_not_shown(cli, tmp_path):
    for name in "ab":
        safeckpt.save(
            {"args": {"hub_token": f"hush-{name}", "pad_token": "<pad>"}, "note": f"hf_{name * 34}"}, tmp_path / name
        )
    a, b = tmp_path / "a", tmp_path / "b"
    for call in (("inspect", a), ("inspect", a, "--json"), ("inspect", a, "--entry", "args.hub_token"), ("diff", a, b)):
        assert "<hidden>" in (out := cli(*call).out) and "hush" not in out and "hf_a" not in out
    assert "<pad>" in cli("inspect", a).out
