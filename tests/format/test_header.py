import base64
import io
import json
import tracemalloc

import pytest
import safetensors
import torch
import xxhash
from safetensors.torch import save_file as stock_save

import safeckpt
from tests.support.compare import assert_same
from tests.support.files import flip, forge, split, stock_tensors
from tests.support.processes import python, run

BASE = torch.arange(12.0).view(3, 4)
STATE = {"w": BASE.t(), "tie": BASE.t(), "row": BASE[1], "half": torch.ones(3).half(), "step": 7, "tags": {"a"}}


@pytest.fixture
def content(path):
    safeckpt.save(STATE, path, metadata={"note": "hello"})
    return path.read_bytes()


def test_every_flipped_bit_is_found(content):
    for position in range(len(content)):
        for bit in range(8):
            damaged = bytearray(content)
            damaged[position] ^= 1 << bit
            with pytest.raises(safeckpt.CorruptCheckpointError):
                safeckpt.load(io.BytesIO(damaged))


@pytest.mark.slow
def test_every_damaged_byte_of_a_file_on_disk_is_found(content, path):
    for position in range(len(content)):
        flip(path, position, 0xFF)
        assert not safeckpt.verify(path).ok
        flip(path, position, 0xFF)
    assert safeckpt.verify(path).ok


def test_no_value_of_the_first_bytes_makes_it_pass_for_a_foreign_file(content):
    for position in range(64):
        for value in set(range(256)) - {content[position]}:
            with pytest.raises(safeckpt.CorruptCheckpointError):
                safeckpt.load(io.BytesIO(content[:position] + bytes([value]) + content[position + 1 :]))


def test_every_truncation_is_found(content, path):
    for length in reversed(range(len(content))):
        with open(path, "r+b") as file:
            file.truncate(length)
        with pytest.raises(safeckpt.CorruptCheckpointError, match=r"cut short|empty"):
            safeckpt.load(path)


def test_trailing_bytes_are_found(content, path):
    path.write_bytes(content + b"\0")
    with pytest.raises(safeckpt.CorruptCheckpointError, match="goes on past"):
        safeckpt.load(path)


def test_the_file_is_as_the_spec_says(path):
    tensor = torch.rand(200_000)
    safeckpt.save({"small": torch.ones(3, dtype=torch.uint8), "large": tensor}, path, metadata={"k": "v"})
    (header, data), content = split(path), path.read_bytes()
    metadata, start = header["__metadata__"], len(content) - len(data)
    assert start % 4096 == 0 and content[8:44] == b'{"__metadata__":{"safeckpt.header":"'
    assert metadata["safeckpt.header"] == xxhash.xxh3_64_hexdigest(content[:44] + content[60:start])
    assert (metadata["format"], metadata["k"], metadata["safeckpt.version"]) == ("pt", "v", "1")
    chunks = [data[800_000:], data[:524_288], data[524_288:800_000]]
    assert base64.b64decode(metadata["safeckpt.checksums"]) == b"".join(map(xxhash.xxh3_64_digest, chunks))
    assert json.loads(metadata["safeckpt.tree"]) == {"root": ["dict", ["names", 0], ["tensors", 0, 2]], "shared": []}


def plain_file(table, data=b""):
    text = table if isinstance(table, bytes) else json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, start, stop, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


BAD_FILES = {
    "huge header": (2**62).to_bytes(8, "little") + b"{}",
    "header beyond the file": (90_000_000).to_bytes(8, "little") + b"{}",
    "huge tensor": plain_file({"w": entry([2**40], 0, 2**40)}),
    "shape beyond its offsets": plain_file({"w": entry([2**40], 0, 1)}, b"x"),
    "overlap": plain_file({"a": entry([2], 0, 2), "b": entry([2], 0, 2)}, b"xx"),
    "gap": plain_file({"a": entry([1], 1, 2)}, b"xx"),
    "negative shape": plain_file({"a": entry([-1, -1], 0, 1)}, b"x"),
    "fractional shape": plain_file({"a": entry([1.0], 0, 1)}, b"x"),
    "overflowing empty shape": plain_file({"a": entry([0, 2**62, 2**62], 0, 0)}),
    "many dimensions": plain_file({"a": entry([1] * 1000, 0, 1)}, b"x"),
    "unknown dtype": plain_file({"a": entry([1], 0, 1, "Q3")}, b"x"),
    "half a pair of F4": plain_file({"a": entry([3], 0, 1, "F4")}, b"x"),
    "entry without fields": plain_file({"a": 1}),
    "metadata of numbers": plain_file({"__metadata__": {"a": 1}}),
    "not an object": plain_file([]),
    "not UTF-8": plain_file(b'{"\xff":1}'),
    "deep nesting": plain_file(b'{"a":' + b"[" * 200_000),
}


class Pipe:
    def __init__(self, content):
        self.read = io.BytesIO(content).read


@pytest.mark.parametrize("opened", [io.BytesIO, Pipe])
@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_header_is_refused_without_allocating_what_it_claims(name, opened):
    load = safeckpt.load
    tracemalloc.start()
    try:
        with pytest.raises(safeckpt.CorruptCheckpointError):
            load(opened(BAD_FILES[name]))
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_deep_nesting_cannot_crash_a_program_that_raised_the_recursion_limit(content, path, tmp_path):
    (tmp_path / "deep").write_bytes(plain_file(b'{"a":' + b"[" * 5_000_000))
    code = """
        import sys, safeckpt
        sys.setrecursionlimit(10**8)
        print(safeckpt.verify(sys.argv[1]).problems, safeckpt.verify(sys.argv[2]).ok)
    """
    output = run(python(code, tmp_path / "deep", path))
    assert "more than 100 levels" in output and output.split()[-1] == "True"


@pytest.mark.parametrize(
    "change",
    [
        {"safeckpt.records": '{"strides":[[0,[1000000000000,1]]]}'},
        {"safeckpt.records": '{"dtypes":[[0,"complex128"]]}'},
        {"safeckpt.records": '{"devices":[[0,9,"cuda:0"]]}'},
        {"safeckpt.records": "[]"},
        {"safeckpt.checksums": "AAAAAAAAAAA="},
        {"safeckpt.tree": '{"entry":0}'},
    ],
)
def test_records_that_do_not_fit_are_corruption(content, path, change):
    forge(path, lambda header: header["__metadata__"].update(change))
    with pytest.raises(safeckpt.CorruptCheckpointError, match="not valid"):
        safeckpt.load(path)


def test_a_newer_version_asks_for_an_upgrade(content, path):
    forge(path, lambda header: header["__metadata__"].update({"safeckpt.version": "2"}))
    with pytest.raises(safeckpt.CheckpointError, match=r"version '2'.*Upgrade safeckpt"):
        safeckpt.load(path)


@pytest.mark.parametrize(
    "oversized", [lambda text: ({text: torch.ones(1)}, None), lambda text: ({}, {"k": text})], ids=["name", "metadata"]
)
def test_a_header_that_readers_would_refuse_is_not_written(path, oversized):
    state, metadata = oversized("n" * 100_000_000)
    with pytest.raises(safeckpt.UnsupportedValueError, match="more than 100,000,000 bytes"):
        safeckpt.save(state, path, metadata=metadata)
    assert not path.exists()


@pytest.mark.parametrize("metadata", [{"step": 1}, {1: "a"}, {"k": "\udcff"}, {"safeckpt.note": "mine"}])
def test_bad_metadata_is_refused(path, metadata):
    with pytest.raises(safeckpt.UnsupportedValueError, match=r"metadata\["):
        safeckpt.save({}, path, metadata=metadata)


def test_metadata_may_be_copied_from_another_of_our_files(content, path, round_trip):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert_same(round_trip([torch.ones(5)], metadata=metadata), [torch.ones(5)])
    assert split(path)[0]["__metadata__"]["note"] == "hello"


def test_a_file_that_another_tool_rewrote_opens_only_on_request(content, path):
    tensors = {name: tensor * 2 for name, tensor in stock_tensors(path).items()}
    stock_save(tensors, path, split(path)[0]["__metadata__"])
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"another tool has saved.*verify=False") as error:
        safeckpt.load(path)
    assert error.value.code == "rewritten" and "backup" not in str(error.value)
    with pytest.warns(UserWarning, match="only its plain tensors"):
        assert_same(safeckpt.load(path, verify=False)["w"], tensors["w"])
