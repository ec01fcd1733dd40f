"""Finding an engine's files in a folder by their names alone. No torch."""

import re
from collections import defaultdict
from collections.abc import Iterable

from safeckpt.errors import damaged
from safeckpt.layouts.base import Listing
from safeckpt.layouts.engines.names import DCP, DCP_METADATA, RANK_FILE, RANK_FILES, ZERO, ZERO_FILE, EngineFiles
from safeckpt.layouts.other_tools import readable_names_in
from safeckpt.storage import fs

LATEST = "latest"
_STEP_TAG = re.compile(r"global_step\d+")
_NUMBERED = re.compile(r"checkpoint[-_]\d+")
_ACCELERATES_TAG = re.compile(r"pytorch_model(?P<number>_\d+)?")
_ACCELERATES_FSDP = re.compile(r"(pytorch_(?=model_fsdp))?(?P<stem>model|optimizer)(_fsdp)?_(?P<number>\d+)")
# What scripts call the folders of one checkpoint. Any other name may be that of a whole one.
_ENTRY_FOLDER = re.compile(r"(model|weights|optim|optimizer|(lr_)?scheduler|ema|dataloader|extra_state)(_\d+)?")
_USUAL_KEYS = {"weights": "model", "optim": "optimizer"}


def directly_in(listing: Listing) -> list[EngineFiles]:
    folder, names = listing.path, listing.names
    if whole := _zero(folder, names) or _dcp(folder, names):
        return [whole[0]._replace(is_lone=sum(name.endswith(".pt") for name in names) == 1)]
    if _is_a_run(listing):
        return []
    families = _families(names)
    # One file alone is an ordinary pickle, unless its name counts others.
    if not any(
        (len(files) > 1 and _has_first_ranks(files)) or "world_size_" in files[0] for files in families.values()
    ):
        return []
    is_alone = len(families) == 1 and not beside_rank_files(names)
    keys = {stem: "" if is_alone else _USUAL_KEYS.get(stem, stem or "state") for stem in families}
    return [EngineFiles(RANK_FILES, folder, files, keys[stem]) for stem, files in families.items()]


def _has_first_ranks(files: list[str]) -> bool:
    """Unlike lora_rank8.pt and lora_rank16.pt."""
    return any(int(match["rank"]) < 2 for match in map(RANK_FILE.fullmatch, files) if match)


def beside_rank_files(names: list[str]) -> dict[str, str]:
    """By entry."""
    stems = {name.rpartition(".")[0]: name for name in names if name.endswith((".pt", ".pth", ".safetensors"))}
    return {stem: name for stem, name in stems.items() if not RANK_FILE.fullmatch(name)}


def below(listing: Listing) -> list[EngineFiles]:
    """In the folder that `latest` names, or in one for each entry."""
    if tag := _tag_in(listing):
        return [EngineFiles(ZERO, folder := fs.join(listing.path, tag), readable_names_in(folder))]
    if _is_a_run(listing):
        return []
    inner = {name: fs.join(listing.path, name) for name in filter(_ENTRY_FOLDER.fullmatch, listing.names)}
    return [
        found._replace(key=_USUAL_KEYS.get(name, name))
        for name, folder in inner.items()
        for found in _dcp(folder, readable_names_in(folder))
    ]


def of_framework(listing: Listing) -> list[EngineFiles]:
    """Under the names that the Trainer and Accelerate give them."""
    found = []
    for name in listing.names:
        folder = fs.join(listing.path, name)
        if _STEP_TAG.fullmatch(name) and name == _tag_in(listing):
            found += _zero(folder, readable_names_in(folder))
        elif match := _ACCELERATES_TAG.fullmatch(name):
            found += [each._replace(key=match["number"] or "") for each in _zero(folder, readable_names_in(folder))]
        elif match := _ACCELERATES_FSDP.fullmatch(name):
            found += [each._replace(key=_entry(match)) for each in _dcp(folder, readable_names_in(folder))]
    for stem, files in _families(listing.names).items():
        if match := _ACCELERATES_FSDP.fullmatch(stem.removesuffix("_fsdp") + "_fsdp_0" * stem.endswith("_fsdp")):
            found.append(EngineFiles(RANK_FILES, listing.path, files, _entry(match)))
    return found


def _entry(match: re.Match[str]) -> str:
    return match["stem"] + f"_{match['number']}" * bool(int(match["number"]))


def _zero(folder: str, names: list[str]) -> list[EngineFiles]:
    return [EngineFiles(ZERO, folder, names)] * any(map(ZERO_FILE.fullmatch, names))


def _dcp(folder: str, names: list[str]) -> list[EngineFiles]:
    is_dcp = any(DCP_METADATA.fullmatch(name) or name.endswith(".distcp") for name in names)
    return [EngineFiles(DCP, folder, names)] * (is_dcp and not fs.is_folder(fs.join(folder, ".metadata")))


def _families(names: Iterable[str]) -> dict[str, list[str]]:
    families = defaultdict(list)
    for match in filter(None, map(RANK_FILE.fullmatch, names)):
        families[match["stem"]].append(match[0])
    return families


def _is_a_run(listing: Listing) -> bool:
    return any(map(_NUMBERED.fullmatch, listing.names))


def _tag_in(listing: Listing) -> str | None:
    if _is_a_run(listing):  # which has gone on, so `latest` is out of date
        return None
    tags = list(filter(_STEP_TAG.fullmatch, listing.names))
    if LATEST not in listing.names or not fs.is_file(path := fs.join(listing.path, LATEST)):
        return tags[0] if len(tags) == 1 else None
    tag = _text_of(path)
    return tag if tag in listing.names and _zero("", readable_names_in(fs.join(listing.path, tag))) else None


def _text_of(path: str) -> str:
    return fs.read(path, 1000).decode("utf-8-sig", "replace").strip()


def check_latest(listing: Listing) -> None:
    """For a folder in which no checkpoint was found."""
    if LATEST in listing.names and fs.is_file(path := fs.join(listing.path, LATEST)):
        tag = _text_of(path)
        if tag not in listing.names and (_STEP_TAG.fullmatch(tag) or "zero_to_fp32.py" in listing.names):
            raise damaged(path, f"it names {tag!r}, and there is no such checkpoint beside it.", "missing-file")
