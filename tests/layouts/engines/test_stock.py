"""Stock sharded checkpoints, as real ranks have just written them, read in one process."""

import os
import re
import shutil
import sys

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import safeckpt
from tests.ranks import sharded_stock
from tests.support import stock
from tests.support.cases import Launch, deepspeed_is_missing, each_case_of
from tests.support.compare import assert_same, shares_memory
from tests.support.files import flip
from tests.support.processes import run
from tests.support.sharded import ZEROS, assert_carried_over, whole

with_deepspeed = pytest.mark.skipif(bool(deepspeed_is_missing()), reason="needs DeepSpeed")
with_fsdp1 = pytest.mark.skipif(bool(sharded_stock.NO_FSDP1), reason=sharded_stock.NO_FSDP1)


def each_of(*names):
    marks = {"zero": with_deepspeed, "fsdp1": with_fsdp1}
    marked = [pytest.param(name, marks=[mark for word, mark in marks.items() if word in name]) for name in names]
    return pytest.mark.parametrize("name", marked)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return Launch(sharded_stock, tmp_path_factory.mktemp("stock"))


@pytest.fixture(scope="module")
def three(two):
    return Launch(sharded_stock, two.folder, 3)


@pytest.fixture(scope="module")
def four(two):
    return Launch(sharded_stock, two.folder, 4)


@pytest.fixture(scope="module")
def written(three):
    return three.folder


@each_case_of(sharded_stock)
def test_on_two_ranks(two, name):
    two.check(name)


@each_case_of(sharded_stock, 3)
def test_on_three_ranks(three, name):
    three.check(name)


@pytest.mark.parametrize("ranks", [2, 3])
@each_of(*ZEROS, *sharded_stock.ZERO_OPTIONS, *sharded_stock.FORMS, sharded_stock.FSDP1, "tp-dcp", "tp-files")
def test_it_is_the_live_state(written, name, ranks):
    stock.assert_loads_as_live(folder := written / f"{name}-on-{ranks}")
    live, found = stock.live_state(folder), whole(stock.plain_resumed(folder))
    if "elastic" in name:  # which has no settings
        live["rates"][0] = found["rates"][0]
    assert_carried_over(found, live)
    report = safeckpt.verify(folder)
    assert report.ok and not report.unchecked


@each_case_of(sharded_stock, 4)
def test_a_mesh_of_two_dimensions(four, name):
    four.check(name)
    folder = four.folder / f"{name.removeprefix('written_on_a_mesh-')}-on-4"
    assert_carried_over(whole(stock.plain_resumed(folder)), stock.live_state(folder))


def test_metadata_of_each_rank(written, tmp_path):
    if not (written / "apart-on-3").exists():
        pytest.skip("needs torch 2.9")
    stock.assert_loads_as_live(written / "apart-on-3")
    for rank in range(3):
        folder = shutil.copytree(written / "apart-on-3", tmp_path / str(rank))
        for name in (f"__{rank}.metadata", f"__{rank}_0.distcp"):
            (folder / name).unlink()
            with pytest.raises(safeckpt.CorruptCheckpointError, match=f"__{rank}.metadata"):
                safeckpt.load(folder)


@each_of("zero2-bf16", "zero3-bf16")
def test_convert_agrees_with_zero_to_fp32(written, tmp_path, name):
    folder = written / f"{name}-on-3"
    code = f"""if 1:
        import sys, torch
        sys.path.insert(0, {str(folder)!r})
        from zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as joined
        torch.save(joined({str(folder)!r}), {str(tmp_path / "theirs.pt")!r})
    """
    run([sys.executable, "-B", "-c", code])
    safeckpt.convert(folder, f"{tmp_path}/ours/", dtype=torch.float32)
    ours, theirs = safeckpt.load(tmp_path / "ours"), torch.load(tmp_path / "theirs.pt")
    assert ours.keys() == theirs.keys() | {"notes._extra_state"} and shares_memory(
        ours["head.weight"], ours["embed.weight"]
    )
    for key, value in theirs.items():
        assert_same(ours[key].float(), value.detach().float())


def test_convert_agrees_with_dcp_to_torch_save(written, tmp_path):
    dcp_to_torch_save(folder := written / "fsdp2-dcp-on-3", tmp_path / "theirs.pt")
    safeckpt.convert(folder, tmp_path / "ours")
    assert (
        safeckpt.diff(tmp_path / "ours", tmp_path / "theirs.pt").equal
        and safeckpt.diff(folder, tmp_path / "ours").equal
    )
    assert "model.gate.bias" in safeckpt.diff(folder, written / "fsdp2-dcp-on-3-earlier").changed


def data_files(folder):
    return sorted(path for path in folder.rglob("*") if path.suffix in (".pt", ".distcp"))


@each_of("zero1-fp32", "zero2-bf16", "zero3-bf16", "fsdp2-dcp", "fsdp2-files")
@pytest.mark.parametrize("harm", ["missing", "cut", "flipped"])
def test_harm_to_any_file_names_it(written, tmp_path, name, harm):
    for number in range(len(data_files(written / f"{name}-on-3"))):
        file = data_files(folder := shutil.copytree(written / f"{name}-on-3", tmp_path / str(number)))[number]
        if harm == "missing":
            file.unlink()
        elif harm == "cut":
            os.truncate(file, file.stat().st_size - 30)
        else:
            for start in re.finditer(rb"data\.pkl.{0,80}?\x80\x02", file.read_bytes(), re.DOTALL):
                flip(file, start.end())
        assert [file.name in problem for problem in safeckpt.verify(folder).problems][:1] == [True]
        with pytest.raises(safeckpt.CorruptCheckpointError, match=re.escape(file.name)):
            safeckpt.load(folder)


@each_of("zero1-fp32", "zero2-bf16", "zero3-bf16", "fsdp2-files")
def test_a_file_of_another_step_is_named(written, tmp_path, name):
    for number, earlier in enumerate(data_files(written / f"{name}-on-3-earlier")):
        folder = shutil.copytree(written / f"{name}-on-3", tmp_path / str(number))
        shutil.copy(earlier, data_files(folder)[number])
        with pytest.raises(safeckpt.CorruptCheckpointError, match="another step") as error:
            safeckpt.load(folder)
        assert earlier.name in str(error.value)


def test_a_dcp_file_of_another_step_is_named(written, tmp_path):
    folder = shutil.copytree(written / "fsdp2-dcp-on-3", tmp_path / "mixed")
    shutil.copy(written / "fsdp2-dcp-on-3-earlier/__2_0.distcp", folder)
    with pytest.raises(safeckpt.CorruptCheckpointError, match="another step") as error:
        safeckpt.load(folder)
    assert "__2_0.distcp" in str(error.value)


@with_deepspeed
def test_files_of_another_world_size(written, tmp_path):
    folder = shutil.copytree(written / "zero2-fp32-on-3", tmp_path / "mixed")
    shutil.copytree(written / "zero2-fp32-on-2", folder, dirs_exist_ok=True)
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"rank_2_.*saved by 2 ranks"):
        safeckpt.load(folder)
