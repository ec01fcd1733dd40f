import contextlib
import gc
import os
import threading

import pytest
import torch
from hypothesis import settings

import safeckpt
from safeckpt.storage.common import retrying
from safeckpt.tensorio.write import flat_file

pytest.register_assert_rewrite("tests.support")

from tests.support import stores  # noqa: E402
from tests.support.proxy import Proxy  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ.setdefault("DS_ACCELERATOR", "cpu")
# No test may find, or look for, real credentials.
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE"):
    os.environ.pop(name, None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.fixture
def round_trip(path):
    """Saves a value and loads it, and has the stock reader open the file on the way."""
    from tests.support.files import stock_tensors

    def save_and_load(value, **options):
        safeckpt.save(value, path, **options)
        stock_tensors(path)
        return safeckpt.load(path)

    return save_and_load


@pytest.fixture
def gate(monkeypatch):
    """Holds back the writing of tensor files until it is set."""
    opened, write = threading.Event(), flat_file.write_file
    monkeypatch.setattr(flat_file, "write_file", lambda *arguments: opened.wait(60) and write(*arguments))
    yield opened
    opened.set()


@pytest.fixture(scope="session")
def large_state():
    """Enough for threads and direct I/O, with sizes that end nowhere near a page, a chunk or a block."""
    generator = torch.Generator().manual_seed(0)

    def values(*shape):
        return torch.rand(shape, generator=generator)

    return {
        "odd": values(3_000_001),
        "transposed": values(1301, 2003).t(),
        "channels_last": values(7, 130, 41, 43).to(memory_format=torch.channels_last),
        "gaps": values(901, 2000).double()[:, ::3],
        "small": [values(n).half() for n in range(200)],
        "bytes": (values(9_000_001) * 255).byte(),
    }


@pytest.fixture
def cli(capfd):
    from tests.support.commands import command_line

    return command_line(capfd)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "s3_port" in item.fixturenames:
            item.add_marker(pytest.mark.s3)


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk through all of torch and transformers


@pytest.fixture(scope="session")
def s3_port():
    pytest.importorskip("s3fs")
    with stores.s3_server() as port:
        yield port


@pytest.fixture
def bucket(s3_port):
    return stores.Bucket(s3_port)


@pytest.fixture
def proxy(s3_port):
    with contextlib.closing(Proxy(s3_port, delay=0.002)) as made:
        made.options = stores.options_for(made.address)
        yield made


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(retrying, "WAITS", (0,) * len(retrying.WAITS))
