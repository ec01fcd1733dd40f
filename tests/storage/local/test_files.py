import errno
import os

import pytest

import safeckpt
from tests.support.compare import assert_same
from tests.support.platforms import as_macos, as_windows, evict, is_direct, open_paths


def refuse_direct_open(monkeypatch):
    real = os.open

    def open_(path, flags, *arguments, **options):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", open_)


def refuse_direct_io(monkeypatch):
    def refusing(real):
        def call(fd, *arguments):
            if is_direct(fd):
                raise OSError(errno.EINVAL, "Invalid argument")
            return real(fd, *arguments)

        return call

    for name in ("pwrite", "preadv"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))


def transfer_in_parts(monkeypatch):
    pwrite, preadv = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: pwrite(fd, data[:204_800], offset))
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, offset: preadv(fd, [buffers[0][:204_800]], offset))


@pytest.mark.parametrize("handicap", [as_macos, as_windows, refuse_direct_open, refuse_direct_io, transfer_in_parts])
def test_every_path_writes_the_same_bytes_and_reads_them(path, large_state, monkeypatch, handicap):
    safeckpt.save(large_state, path)
    tuned = path.read_bytes()
    handicap(monkeypatch)
    safeckpt.save(large_state, path)
    assert path.read_bytes() == tuned
    assert_same(safeckpt.load(path), large_state)
    evict(path)
    assert_same(safeckpt.load(path), large_state)
    assert os.listdir(path.parent) == [path.name] and str(path) not in open_paths()


@pytest.fixture
def direct_bytes(monkeypatch, tmp_path):
    """How many bytes have gone through direct I/O since last asked."""
    probe = tmp_path / "probe"
    probe.write_bytes(bytes(4096))
    evict(probe)
    try:
        os.close(os.open(probe, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct I/O")
    if os.stat(tmp_path).st_dev >> 8 == 0:
        pytest.skip("the temporary folder is not on a disk")
    counts = []

    def counting(real):
        def call(fd, *arguments):
            count = real(fd, *arguments)
            counts.append(count * is_direct(fd))
            return count

        return call

    for name in ("pwrite", "preadv"):
        monkeypatch.setattr(os, name, counting(getattr(os, name)))

    def take():
        total = sum(counts)
        counts.clear()
        return total

    return take


def test_direct_io_is_used_where_it_pays(path, large_state, direct_bytes, monkeypatch):
    safeckpt.save(large_state, path)
    most = path.stat().st_size * 0.99
    assert direct_bytes() > most
    evict(path)
    assert_same(safeckpt.load(path), large_state)
    assert direct_bytes() > most
    safeckpt.load(path)  # a file that is read again goes into the cache
    assert direct_bytes() == 0
    evict(path)
    monkeypatch.setenv("LOCAL_RANK", "1")  # ranks share one read through the cache
    safeckpt.load(path, "cpu")
    assert direct_bytes() == 0


def test_a_read_error_names_the_file(path, monkeypatch):
    safeckpt.save({}, path)

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(OSError, match=path.name) as caught:
        safeckpt.load(path)
    assert caught.value.errno == errno.EIO
