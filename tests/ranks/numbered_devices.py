"""Run alone: saving from and loading onto numbered fake devices. Prints each case's outcome as JSON."""

import io
import json
import os
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import safeckpt
from safeckpt.core.tensors import streams
from safeckpt.core.tensors.devices import can_hold
from safeckpt.tensorio.write import background
from tests.support import fake_devices
from tests.support.compare import assert_same
from tests.support.fake_devices import backend
from tests.support.files import forge

fake_devices.install()
VALUES = torch.arange(24.0).view(4, 6)
RING = 10
SBATCH = {"SLURM_JOB_ID": "9", "SLURM_LOCALID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}


def saved(path, *indices):
    state = {f"w{index}": VALUES.to(f"fake:{index}") for index in indices}
    safeckpt.save({**state, "step": torch.tensor(3.0)}, path)
    backend.touched.clear()
    return path


def devices(path, *arguments, **variables):
    with mock.patch.dict(os.environ, variables):
        loaded = safeckpt.load(path, *arguments)
    assert all(torch.equal(tensor.cpu(), VALUES) for name, tensor in loaded.items() if name != "step")
    return [str(tensor.device) for tensor in loaded.values()]


def case_each_rank_touches_only_its_own_device(path):
    saved(path, 0)
    for rank in range(8):
        backend.touched.clear()
        assert devices(path, LOCAL_RANK=str(rank), WORLD_SIZE="8") == [f"fake:{rank}", "cpu"]
        assert backend.touched == {rank}


def case_a_file_from_another_kind_of_accelerator(path):
    records = json.dumps({"devices": [[0, 1, "cuda:5"]]})
    forge(saved(path, 0), lambda header: header["__metadata__"].update({"safeckpt.records": records}))
    assert devices(path, LOCAL_RANK="2") == ["fake:2", "cpu"]
    assert devices(path) == ["fake:0", "cpu"]


def case_a_lone_process_keeps_a_spread_model(path):
    saved(path, 1, 6)
    for variables in ({}, {"SLURM_LOCALID": "0", "SLURM_NTASKS": "1"}, {"LOCAL_RANK": "0", "WORLD_SIZE": "1"}):
        assert devices(path, **variables) == ["fake:1", "fake:6", "cpu"]
    assert devices(path, **SBATCH) == ["fake:1", "fake:6", "cpu"]
    assert devices(path, **SBATCH, SLURM_STEP_ID="0") == ["fake:0", "fake:0", "cpu"]
    backend.count = 4
    assert devices(path, LOCAL_RANK="-1") == ["fake:1", "fake:0", "cpu"]


def case_launchers_in_their_order(path):
    saved(path, 0)
    slurm = {"SLURM_LOCALID": "3", "SLURM_NTASKS": "8"}
    mpi = {"OMPI_COMM_WORLD_LOCAL_RANK": "4", "OMPI_COMM_WORLD_SIZE": "8"}
    assert devices(path, **slurm)[0] == "fake:3"
    assert devices(path, **slurm, **mpi)[0] == "fake:4"
    assert devices(path, **slurm, **mpi, LOCAL_RANK="5")[0] == "fake:5"
    backend.current = 6
    assert devices(path, **slurm, **mpi, LOCAL_RANK="5")[0] == "fake:6"
    assert safeckpt.local_device() == torch.device("fake:6")


def case_a_launcher_that_shows_each_rank_one_device(path):
    saved(path, 3)
    backend.count = 1
    assert devices(path, LOCAL_RANK="5") == ["fake:0", "cpu"]


def case_every_form_of_map_location(path):
    saved(path, 1, 2)
    assert devices(path, "cpu") == devices(path, lambda storage, _: storage) == ["cpu"] * 3
    assert not backend.touched
    assert devices(path, torch.device("fake:4")) == devices(path, "fake:4") == devices(path, 4) == ["fake:4"] * 3
    assert devices(path, "local", LOCAL_RANK="7") == ["fake:7"] * 3
    assert devices(path, {"fake:1": "fake:5"}, LOCAL_RANK="7") == ["fake:5", "fake:7", "cpu"]
    seen = []
    assert devices(path, lambda _, location: seen.append(location), LOCAL_RANK="7") == ["fake:7", "fake:7", "cpu"]
    assert seen == ["fake:1", "fake:2", "cpu"]
    with pytest.raises(safeckpt.CheckpointError, match="fake:9, and this process sees 8"):
        safeckpt.load(path, "fake:9")
    assert {str(tensor.device) for tensor in safeckpt.load_file(path, 3).values()} == {"fake:3"}


def case_strides_ties_and_views_on_a_device(path):
    on_device = VALUES.to("fake:1")
    safeckpt.save([on_device.t(), on_device, on_device, on_device[:, ::2]], path)
    loaded = safeckpt.load(path)
    assert_same([tensor.cpu() for tensor in loaded], [VALUES.t(), VALUES, VALUES, VALUES[:, ::2]])
    assert loaded[0].stride() == (1, 6) and loaded[1] is loaded[2]
    safeckpt.save([VALUES, VALUES[1:, 2]], path)
    base, view = safeckpt.load(path, "fake:2")
    base.copy_(VALUES * 2)
    assert_same(view.cpu(), VALUES[1:, 2] * 2)


def case_copies_go_through_reused_pinned_buffers(path):
    large = torch.rand(30_000_000)
    for _ in range(3):
        safeckpt.save(large.to("fake:3"), path)
        assert torch.equal(safeckpt.load(path).cpu(), large)
    assert 1 <= len(backend.pinned) <= RING and {device for _, device in backend.pinned} == {3}
    assert len(backend.host_addresses) > 6 * 8
    assert all(any(address in memory for memory, _ in backend.pinned) for address in backend.host_addresses)


def case_a_pickle_from_cuda_0(path):
    with mock.patch("torch.serialization.location_tag", lambda storage: "cuda:0" if storage.nbytes() > 4 else "cpu"):
        torch.save({"w": VALUES, "step": torch.tensor(3.0)}, path)
    assert devices(path, LOCAL_RANK="5") == ["fake:5", "cpu"] and backend.touched == {5}


def case_load_into_streams_into_the_targets_own_tensors(path):
    saved(path, 0)
    target = {"w0": torch.zeros(6, 4, dtype=torch.float64).to("fake:2").t(), "step": torch.zeros(())}
    memory = target["w0"].held
    safeckpt.load_into(target, path)
    assert_same(memory, VALUES.double())
    assert backend.touched == {2}


def case_snapshots_reuse_pinned_memory_of_the_ranks_own_device(path):
    large = torch.rand(20_000_000)
    for number in range(3):
        safeckpt.save_async([(large + number).to("fake:3"), VALUES.to("fake:3").t()], path).result()
    assert [device for _, device in backend.pinned] == [3, 3] and backend.called_from == {3}
    assert all(any(address in memory for memory, _ in backend.pinned) for address in backend.host_addresses)
    assert_same(safeckpt.load(path, "cpu"), [large + 2, VALUES.t()])


def awkward():
    """New values each time, in more blocks than the ring has buffers, and of sizes that end nowhere near one."""
    small = {f"small{n}": torch.rand(n + 1).half() for n in range(50)}
    strided = {"transposed": torch.rand(1301, 2003).t(), "gaps": torch.rand(901, 600)[:, ::3]}
    return {"long": torch.arange(23_000_001, dtype=torch.int32) + torch.randint(99999, ()).int(), **strided, **small}


def queued(state, device="fake:3"):
    """Tensors that get the values of `state` only once their stream has run."""
    ready = {name: tensor.to(device) for name, tensor in state.items()}
    return {name: torch.zeros_like(tensor).copy_(tensor) for name, tensor in ready.items()}


def on_host(state):
    return {name: tensor.cpu() for name, tensor in state.items()}


def is_same(found, expected):
    return all(torch.equal(found[name], tensor) for name, tensor in expected.items())


def saves_between_kernels(path, save):
    with backend.stream(backend.Stream(torch.device("fake:3"))):
        finish = save(state := queued(expected := awkward()), path)
        on_host({name: tensor.fill_(-1) for name, tensor in state.items()})
    finish and finish.result()
    return is_same(safeckpt.load(path, "cpu"), expected)


def loads_between_kernels(path):
    safeckpt.save(expected := awkward(), path)
    safeckpt.load_into(target := queued(awkward()), path)
    return is_same(on_host(target), expected) and is_same(on_host(safeckpt.load(path, "fake:3")), expected)


ORDERED = (
    partial(saves_between_kernels, save=safeckpt.save),
    partial(saves_between_kernels, save=safeckpt.save_async),
    loads_between_kernels,
)


def case_copies_lie_between_the_kernels_around_them(path):
    for is_right in ORDERED:
        assert is_right(path)
    assert not any(blocks for *_, blocks in backend.copies)
    assert len(used := {stream for _, stream, _ in backend.copies}) == 1
    assert backend.current_stream(torch.device("fake:3")) not in used


def case_each_wait_is_needed(path):
    """Which shows that the case above can fail."""
    side, real = streams._side_stream(torch.device("fake:3")), fake_devices.Stream.synchronize
    for number, (owner, wait, checks) in enumerate(
        [
            (fake_devices.Stream, lambda stream: stream is side and real(stream), ORDERED),
            (fake_devices.Stream, lambda stream: stream is side or real(stream), ORDERED[1:]),
            (fake_devices.Event, lambda event: None, ORDERED[::2]),
        ]
    ):
        for is_right in checks:
            with mock.patch.object(owner, "synchronize", wait):
                assert not is_right(path), (number, is_right)
            side.synchronize()


def case_a_host_tensor_that_the_device_is_still_writing(path):
    for save in (safeckpt.save, lambda *given: safeckpt.save_async(*given).result()):
        on_device, offloaded = VALUES.to("fake:3"), torch.zeros_like(VALUES)
        save([offloaded.copy_(on_device, non_blocking=True), on_device], path)
        assert_same(safeckpt.load(path)[0], VALUES)


def case_a_failing_device_does_not_hide_the_users_error(path):
    ckpt = safeckpt.Checkpointer(path, {"values": VALUES.to("fake:3")})
    with mock.patch.object(torch.accelerator, "empty_host_cache", side_effect=RuntimeError) as freeing:
        with pytest.raises(KeyError), ckpt:
            ckpt.save(1)
            raise KeyError
        assert not freeing.called
        with ckpt:
            ckpt.save(2)
        assert freeing.called


def case_a_stream_a_pickle_and_a_cast_keep_the_order(path):
    safeckpt.save(queued(expected := awkward()), file := io.BytesIO())
    torch.save(expected, path)
    for source in (io.BytesIO(file.getvalue()), path):
        safeckpt.load_into(target := queued({name: each.bfloat16() for name, each in awkward().items()}), source)
        assert is_same(on_host(target), {name: each.bfloat16() for name, each in expected.items()})


def case_a_state_on_two_devices_and_the_host(path):
    expected = [awkward() for _ in range(3)]
    for save in (safeckpt.save, lambda *given: safeckpt.save_async(*given).result()):
        save([queued(expected[0], "fake:1"), expected[1], queued(expected[2], "fake:2")], path)
        assert all(map(is_same, map(on_host, safeckpt.load(path)), expected))


def case_no_copy_outlives_a_load_that_fails(path):
    safeckpt.save(awkward(), path)
    with open(path, "r+b") as file:
        file.seek(90_000_000)
        file.write(b"damage")
    with pytest.raises(safeckpt.CorruptCheckpointError):
        safeckpt.load_into(target := queued(awkward()), path)
    expected = on_host({name: tensor.fill_(7) for name, tensor in target.items()})
    assert ORDERED[0](path) and is_same(on_host(target), expected)


def case_the_ring_does_not_grow_with_the_number_of_files(path):
    state = {str(number): torch.rand(5_000_000) for number in range(12)}
    safeckpt.save(state, path, max_shard_size="20MB")
    assert is_same(on_host(safeckpt.load(path, "fake:3")), state)
    assert len(backend.pinned) <= RING and backend.called_from == {3}


def case_close_gives_pinned_memory_back(path):
    for is_async in (True, False):
        with safeckpt.Checkpointer(path / str(is_async), {"state": queued(awkward())}, background=is_async) as ckpt:
            ckpt.save(1)
            ckpt.resume()
            assert backend.cache
        assert not backend.cache and backend.called_from == {3}


def case_a_forked_worker_frees_no_pinned_memory(path):
    safeckpt.save_async(VALUES.to("fake:3"), path).result()
    if not (child := os.fork()):
        os._exit(sum(user() is not None for _, user in backend.cache))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def case_a_device_gets_only_the_dtypes_that_it_has(path):
    safeckpt.save({"wide": VALUES.double().to("fake:5"), "narrow": VALUES.to("fake:5")}, path)
    backend.lacks = (torch.float64,)
    for map_location in (None, "fake:5"):
        loaded = safeckpt.load(path, map_location)
        assert_same(loaded["wide"], VALUES.double())
        assert str(loaded["narrow"].device) == "fake:5"
    safeckpt.load_into(target := queued({"wide": VALUES * 0, "narrow": VALUES * 0}, "fake:5"), path)
    assert_same(target["wide"].cpu(), VALUES)


def case_diagnose_finds_a_model_on_another_ranks_device(_):
    def codes(rank, ranks, *indices):
        model = torch.nn.Module()
        for index in indices:
            model.register_buffer(f"on{index}", VALUES.to(f"fake:{index}"))
        with mock.patch.dict(os.environ, LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks)):
            return [(finding.code, finding.numbers["device"]) for finding in safeckpt.diagnose(model)]

    assert codes(3, 8, 0) == codes(3, 8, 3, 0) == codes(1, 2, 0) == [("wrong-device", "fake:0")]
    assert codes(3, 8, 3) == codes(0, 8, 0) == codes(-1, 1, 0, 5) == []
    assert codes(0, 4, 0, 1) == codes(1, 4, 2, 3) == codes(1, 4, 1, 5) == []  # two devices for each rank


def case_a_run_keeps_the_random_state_of_its_own_devices(path):
    for name, saver, resumer, restored in [("ranked", "3", "5", {5: 33}), ("alone", "-1", "-1", {1: 11, 3: 33})]:
        backend.reset()
        backend.random_states = {1: 11, 3: 33}
        with mock.patch.dict(os.environ, LOCAL_RANK=saver), safeckpt.Checkpointer(path / name, {"a": 1}) as ckpt:
            ckpt.save(1)
        backend.random_states = {}
        with mock.patch.dict(os.environ, LOCAL_RANK=resumer), safeckpt.Checkpointer(path / name, {"a": 0}) as ckpt:
            ckpt.resume()
        assert {index: state for index, state in backend.random_states.items() if state} == restored
        assert name == "alone" or backend.touched == {3, 5}


def case_ranks_compare_weights_on_their_devices(path):
    from safeckpt.core.flatten import flatten
    from safeckpt.distributed.replicas import fingerprint

    def of(values, device):
        flat = flatten({"even": values.to(device), "odd": values.half().view(-1)[:7].to(device)})
        backend.copies.clear()
        return fingerprint(flat, weights=True)

    nudged = VALUES.clone()
    nudged[3, 3] = nudged[3, 3].nextafter(torch.tensor(0.0))
    assert of(VALUES, "fake:1") == of(VALUES, "fake:2") != of(nudged, "fake:2")
    assert not backend.host_addresses


def spawned(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=2)
    for variables in ({}, {"SLURM_LOCALID": "0", "SLURM_NTASKS": "1"}, SBATCH):
        assert devices(folder / "spawn", **variables) == [f"fake:{rank}", "cpu"]
    assert backend.touched == {rank}
    dist.barrier()
    dist.destroy_process_group()


def case_mp_spawn_sets_no_variable(path):
    saved(path.with_name("spawn"), 5)
    torch.multiprocessing.spawn(spawned, (path.parent,), nprocs=2)


if __name__ == "__main__":
    outcomes = {}
    for name, case in [item for item in globals().items() if item[0].startswith("case_")]:
        background.release_memory()
        streams._pinned_for.clear()
        can_hold.cache_clear()
        backend.reset()
        try:
            case(Path(sys.argv[1]) / name)
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    print(json.dumps(outcomes))
