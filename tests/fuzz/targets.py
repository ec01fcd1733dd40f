"""What the fuzzer tries. An input is a file's bytes, or JSON for a checkpoint whose checksums are made good."""

import base64
import contextlib
import io
import json
import pickle
import pickletools
import shutil
import warnings
import zipfile

import safetensors.torch
import torch
import xxhash

import safeckpt
from safeckpt.core.kinds.tensors import is_plain
from safeckpt.runs.doctor import check_run
from tests.fixtures import contents
from tests.fixtures.contents import FORMAT_1
from tests.support.compare import assert_same, bits
from tests.support.files import forge_manifest, sealed, split

NESTED = ("safeckpt.tree", "safeckpt.records")
REFUSED = object()


def outcome(action, *arguments, **options):
    """Any other error is a find."""
    with warnings.catch_warnings(), contextlib.suppress(safeckpt.CheckpointError):
        warnings.simplefilter("ignore")
        return action(*arguments, **options)
    return REFUSED


def read_in_every_way(place):
    """`place` gives the checkpoint anew for each reader. Returns what `load` does."""
    report, summary = outcome(safeckpt.verify, place()), outcome(safeckpt.inspect, place())
    with contents.allowing_classes():
        loaded = outcome(safeckpt.load, place())
        if summary is REFUSED:  # as most inputs are, and the other readers open them in the same way
            assert loaded is REFUSED
            return loaded
        outcome(safeckpt.load, place(), keys="*0*")
        state = {
            key: value
            for key, value in contents.run_state(contents.network()).items()
            if key in str(list(summary.values))
        }
        outcome(safeckpt.load_into, state or contents.network(), place(), strict=False)
    if report is not REFUSED and report.ok:
        assert (same := outcome(safeckpt.diff, place(), place())) is REFUSED or same.equal
        outcome(safeckpt.convert, place(), io.BytesIO())
    return loaded


def check_values(value, header, data, depth=6):
    """Each tensor that has its memory to itself holds the bytes of one in the header. A view may reorder them."""
    if isinstance(value, (dict, list, tuple)) and depth:
        for item in value.values() if isinstance(value, dict) else value:
            check_values(item, header, data, depth - 1)
    elif type(value) is torch.Tensor and is_plain(value) and 0 < value.nbytes == value.untyped_storage().nbytes():
        stored = [data[slice(*entry["data_offsets"])] for name, entry in header.items() if name != "__metadata__"]
        if '"view"' in header["__metadata__"].get("safeckpt.tree", ""):
            assert sorted(bytes(value.untyped_storage())) in map(sorted, stored)
        else:
            assert bits(value) in stored


def parsed(data):
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return REFUSED


def small_states():
    state = contents.every_kind()
    del state["generators"]
    return [*state.values(), *contents.records().values(), contents.network()]


def saved(state):
    with contents.allowing_classes():
        safeckpt.save(state, file := io.BytesIO())
    return file.getvalue()


class Target:
    def __init__(self, folder):
        self.folder = folder


class Bytes(Target):
    """No checksum is mended: what loads is a seed, or a foreign file that the stock reader reads alike."""

    def seeds(self):
        ours = [saved(state) for state in small_states()]
        return [*ours, safetensors.torch.save({"a": torch.ones(2), "b": torch.arange(3)}, {"c": "a"})]

    def __call__(self, data):
        if data[:2] in (b"PK", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):  # torch's parsers, not ours
            return
        self.known = getattr(self, "known", None) or self.seeds()
        loaded = read_in_every_way(lambda: io.BytesIO(data))
        if loaded is REFUSED or any(map(data.startswith, self.known)):
            return
        assert b"safeckpt.header" not in data[:64]
        with contextlib.suppress(safetensors.SafetensorError):  # it is stricter about JSON, and about what follows
            for name, theirs in safetensors.deserialize(data):
                assert bits(loaded[name]) == bytes(theirs["data"])


class Header(Target):
    """The table, the records and the tree, and the data."""

    def states(self):
        return small_states()

    def seeds(self):
        for state in self.states():
            (path := self.folder / "seed").write_bytes(saved(state))
            header, data = split(path)
            header["__metadata__"] |= {key: json.loads(header["__metadata__"][key]) for key in NESTED}
            yield json.dumps([header, base64.b64encode(data).decode()]).encode()

    def __call__(self, data):
        try:
            header, encoded = json.loads(data)
            content, metadata = base64.b64decode(encoded), header["__metadata__"]
            metadata |= {key: json.dumps(metadata[key]) for key in NESTED if key in metadata}
        except (ValueError, TypeError, LookupError, RecursionError):
            return
        with contextlib.suppress(ValueError, TypeError, LookupError):
            spans = [entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"]
            content = content.ljust(min(1 << 16, max(stop for _, stop in spans)), b"\1")
            digests = [xxhash.xxh3_64_digest(content[start:stop]) for start, stop in spans if stop > start]
            metadata["safeckpt.checksums"] = base64.b64encode(b"".join(digests)).decode()
        check_values(read_in_every_way(lambda: io.BytesIO(sealed(header) + content)), header, content)


class Tree(Target):
    """One node, over the tensors of the file that has every kind."""

    def __init__(self, folder):
        super().__init__(folder)
        self.header, self.data = split(FORMAT_1 / "values.safetensors")
        self.tree = json.loads(self.header["__metadata__"]["safeckpt.tree"])

    def seeds(self):
        nodes = self.tree["root"][2::2]
        parts = [part for node in nodes for part in (node[1:] if node[0] == "list" else [node])]
        return [json.dumps({"root": part, "shared": self.tree["shared"]}).encode() for part in parts]

    def __call__(self, data):
        self.header["__metadata__"]["safeckpt.tree"] = data.decode(errors="replace")
        file = sealed(self.header) + self.data
        check_values(read_in_every_way(lambda: io.BytesIO(file)), self.header, self.data)


class InFolder(Target):
    fixture = file = ""

    def __init__(self, folder):
        super().__init__(folder)
        shutil.copytree(FORMAT_1 / self.fixture, folder / self.fixture)
        self.path = folder / self.fixture
        self.original = safeckpt.load(self.path)

    def seeds(self):
        return [(FORMAT_1 / self.fixture / self.file).read_bytes()]


class Index(InFolder):
    fixture, file = "shards", "model.safetensors.index.json"

    def __call__(self, data):
        (self.path / self.file).write_bytes(data)
        if (loaded := read_in_every_way(lambda: self.path)) is not REFUSED:
            assert_same(loaded, self.original)


class Manifest(InFolder):
    fixture, file = "two-ranks/checkpoint-2", "safeckpt_manifest.json"

    def __call__(self, data):
        if isinstance(manifest := parsed(data), dict):
            forge_manifest(self.path, manifest)
        else:
            (self.path / self.file).write_bytes(data)
        loaded = read_in_every_way(lambda: self.path)
        outcome(safeckpt.latest, self.path.parent)
        outcome(check_run, str(self.path.parent), thorough=True)
        if loaded is not REFUSED and isinstance(loaded.get("model"), dict) and "0.bias" in loaded["model"]:
            assert_same(loaded["model"], self.original["model"])


class Pieces(InFolder):
    fixture, file = "two-ranks/checkpoint-2", "state/model.pieces.json"

    def __call__(self, data):
        (self.path / self.file).write_bytes(data)
        manifest = json.loads((self.path / Manifest.file).read_bytes())
        manifest["files"][self.file] |= {"size": len(data), "checksum": xxhash.xxh3_64_hexdigest(data)}
        forge_manifest(self.path, manifest)
        if (loaded := read_in_every_way(lambda: self.path)) is not REFUSED:
            for name, tensor in loaded["model"].items():  # one that is not listed is empty, as in the outline
                assert tensor.shape == (0,) or tensor.equal(self.original["model"][name])


class Run(Header):
    """A state that `load_into` has a use for, so that its planning is reached."""

    def states(self):
        state = contents.trained(contents.run_state(contents.network()))
        named = torch.optim.SGD(state["model"].named_parameters(), lr=1)
        return [state, {"model": state["model"], "optimizer": state["optimizer"]}, {"optimizer": named}]


class InStock(Target):
    """One pickle of a stock sharded checkpoint, as JSON for its instructions. Its archive gets a good CRC."""

    fixture = file = ""

    def __init__(self, folder):
        super().__init__(folder)
        self.path = shutil.copytree(contents.STOCK / self.fixture, folder / self.fixture)
        self.original = (self.path / self.file).read_bytes()
        self.records = None
        if self.original.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(self.original)) as archive:
                self.records = {name: archive.read(name) for name in archive.namelist()}

    def seeds(self):
        content = self.original if self.records is None else next(iter(self.records.values()))
        return [content, instructions_of(content)]

    def __call__(self, data):
        content = pickle_of(listed) if isinstance(listed := parsed(data), list) else data
        if self.records is None:
            (self.path / self.file).write_bytes(content)
        else:
            with zipfile.ZipFile(self.path / self.file, "w") as archive:
                for name, record in self.records.items():
                    archive.writestr(name, content if name.endswith("data.pkl") else record)
        read_in_every_way(lambda: self.path)


def instructions_of(content):
    """Strings and numbers stand as themselves, and every other instruction as a list of its bytes in hex."""
    found = list(pickletools.genops(content))
    stops = [start for _, _, start in found[1:]] + [len(content)]
    listed = [
        argument if "UNICODE" in opcode.name or "BININT" in opcode.name else [content[start:stop].hex()]
        for (opcode, argument, start), stop in zip(found, stops, strict=True)
    ]
    return json.dumps(listed, separators=(",", ":")).encode()


def pickle_of(listed):
    def encoded(item):
        with contextlib.suppress(TypeError, ValueError, LookupError):
            return bytes.fromhex(item[0] if type(item) is list else None)
        return pickletools.optimize(pickle.dumps(item, 2))[2:-1]

    return b"".join(map(encoded, listed))


class Dcp(InStock):
    fixture, file = "dcp", ".metadata"


class ZeroModel(InStock):
    fixture, file = "zero3", "global_step3/zero_pp_rank_0_mp_rank_00_model_states.pt"


class ZeroOptimizer(InStock):
    fixture, file = "zero2", "global_step3/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"


class RankFile(InStock):
    fixture, file = "files", "model_world_size_3_rank_0.pt"


TARGETS = {
    cls.__name__.lower(): cls
    for cls in (Bytes, Header, Tree, Index, Manifest, Pieces, Run, Dcp, ZeroModel, ZeroOptimizer, RankFile)
}
