import gzip
import io
import pickle

import numpy as np
import pytest
import safetensors.torch as stock
import torch

import safeckpt
from tests.support.compare import assert_same


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "description"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "Git LFS pointer.*git lfs pull"),
        (b"\n<!DOCTYPE html><html><body>Sign in</body></html>", "HTML page"),
        (b"", "empty"),
        (bytes(5000), "zeros"),
        (b'{"error": "Repository not found"}', "no weight_map"),
        (b"Entry not found", "it starts b'Entry not found'"),
        (gzip.compress(b"x" * 100), "compressed"),
        (b"GGUF\x03" + bytes(40), "GGUF"),
        (written(lambda file: np.savez(file, a=1)), "not written by torch.save.*a.npy"),
        (written(lambda file: torch.save(torch.ones(99), file))[:-30], "cut short"),
        (stock.save({"w": torch.ones(9)})[:-1], "cut short"),
        (pickle.dumps({"w": [1, 2, 3]}), "plain pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_says_what_the_file_is(path, content, description):
    path.write_bytes(content)
    with pytest.raises(safeckpt.CheckpointError, match=f"{path}: .*{description}"):
        safeckpt.load(path)


@pytest.mark.parametrize("name", ["a.safetensors", "a.bin", "a.json", "a"])
def test_content_decides_and_not_the_extension(tmp_path, name):
    state = {"w": torch.rand(2)}
    for write in (stock.save_file, torch.save, lambda *given: torch.save(*given, _use_new_zipfile_serialization=False)):
        write(state, tmp_path / name)
        assert_same(safeckpt.load(tmp_path / name), state)


def test_a_header_whose_length_looks_like_a_pickle(path):
    text = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(0x0280)
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"\7")
    assert safeckpt.load(path)["w"].tolist() == [7]
