import io
import threading

import pytest
import torch

import safeckpt
from safeckpt.tensorio.blocks import BLOCK
from tests.support.compare import assert_same
from tests.support.files import stock_tensors
from tests.support.processes import python, run


def test_the_stock_reader_sees_the_values_of_a_large_state(path, large_state, round_trip):
    assert_same(round_trip(large_state), large_state)
    stock = stock_tensors(path)
    for name in ("odd", "transposed", "channels_last", "gaps", "bytes"):
        assert_same(stock[name], large_state[name])


@pytest.mark.parametrize("size", [4095, 4096, 4097, 512 << 10, BLOCK - 1, BLOCK, BLOCK + 1, 16 << 20, 2 * BLOCK + 5])
def test_sizes_at_the_boundaries(round_trip, size):
    state = [torch.randint(256, (size,), dtype=torch.uint8) for _ in range(2)]
    assert_same(round_trip(state), state)


def test_saving_leaves_a_tensor_resizable(path):
    tensor = torch.ones(100_000)
    safeckpt.save(tensor, path)
    assert tensor.untyped_storage().resizable()


def test_a_file_is_sound_even_if_another_thread_changes_the_state(path):
    tensor, done = torch.zeros(10_000_000), threading.Event()

    def keep_changing():
        while not done.is_set():
            tensor.add_(1)

    thread = threading.Thread(target=keep_changing)
    thread.start()
    try:
        safeckpt.save(tensor, path)
    finally:
        done.set()
        thread.join()
    assert safeckpt.verify(path).ok


def test_a_stream_cannot_be_mended_so_a_change_between_its_two_passes_raises():
    tensor = torch.zeros(10)

    class Meddling(io.BytesIO):
        def write(self, data):
            tensor.add_(1)
            return super().write(data)

    with pytest.raises(safeckpt.CheckpointError, match="changed while it was being written"):
        safeckpt.save(tensor, Meddling())


def test_saving_from_an_exit_handler(path):
    code = """
        import atexit, sys, torch, safeckpt
        atexit.register(lambda: safeckpt.save(torch.ones(10_000_000), sys.argv[1]))
    """
    run(python(code, path))
    assert safeckpt.load(path).eq(1).all()
