"""The way back: a Trainer's or an Accelerator's checkpoint as they write it themselves. The only pickles we write."""

import os
import shutil
from typing import Any

import safetensors.torch
import torch

from safeckpt.commit.protocol import Staged, commit
from safeckpt.conversion.differences import differences
from safeckpt.core.tensors.devices import Placement
from safeckpt.errors import CheckpointError, CorruptCheckpointError, UnsafePickleError, some_of
from safeckpt.format.index import INDEX_SUFFIX, WEIGHTS
from safeckpt.format.manifest import (
    ATTACHED,
    BASE,
    CHANGED,
    INDEX,
    MANIFEST,
    OWN_ENTRIES,
    PIECES,
    PLACES,
    RNG,
    SECOND_PLACE,
    STATE_FOLDER,
    TENSORS,
    Manifest,
)
from safeckpt.layouts.base import Depth, Purpose, Scope, View
from safeckpt.layouts.check import require_valid
from safeckpt.layouts.detect import detect
from safeckpt.layouts.opening import open_checkpoint
from safeckpt.layouts.random_states import to_stock
from safeckpt.layouts.trainer import GUARD_FILES, TRAINER_STATE
from safeckpt.restore.optimizer_fit import recorded_parameters
from safeckpt.runs.named_dir import NamedDir
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.common.interface import naming
from safeckpt.storage.common.names import PIN
from safeckpt.tensorio.read.materialize import build


def write_stock(source: str, target: str) -> None:
    manifest, source = (layout := detect(source)).manifest, layout.folder
    if manifest is None or not layout.is_frameworks:
        raise CheckpointError(
            "only a checkpoint from safeckpt's Trainer or Accelerate adapter has a stock layout.", path=source
        )
    if os.path.lexists(target) and (not os.path.isdir(target) or os.listdir(target)):
        raise CheckpointError("it exists already. Choose a new folder.", path=target)
    require_valid(source, Scope(Depth.BYTES, Purpose.LOAD))
    with naming(target, saving=True), (destination := NamedDir(target, work_beside=True)).locked():
        if (committer := destination.committer).writes_in_place:
            raise CheckpointError("this file system cannot rename a folder. Convert on a disk, and copy.", path=target)
        try:
            _copy_other_files(source, manifest, staged := committer.begin(0))
            (_for_trainer if TRAINER_STATE in manifest.files else _for_accelerate)(source, manifest, staged)
            _check_against(source, manifest, staged)
            names = fs.files_in(staged)
            for name in names:
                fs.sync_written(os.path.join(staged, name))
            commit(committer, Staged(staged, {}, sorted({os.path.dirname(name) for name in names}, reverse=True)))
        finally:
            destination.clean_up()


def _check_against(source: str, manifest: Manifest, staged: str) -> None:
    """An entry at a time. Stock files have one name for a tie, and the random state in another form."""
    for key, file in detect(staged).files.items():
        if key in manifest.entries and not _is_anothers(os.path.basename(file), manifest):
            try:
                with open_checkpoint(source, wanted=key.__eq__) as ours, open_checkpoint(file) as theirs:
                    report = differences(ours, node := ours.structure.subtree(key), theirs, theirs.root)
                    is_lossy = any(each.values for each in recorded_parameters(ours, node))
            except UnsafePickleError:  # it holds a type of the user's own, and its CRCs have passed
                continue
            if is_lossy:
                logger.warning(
                    "%s: %r trains parameters outside the model, which a resume without safeckpt will lose.",
                    source,
                    key,
                )
            if report.changed:
                raise CorruptCheckpointError(
                    f"its {key!r} came out different in {some_of(report.changed)}, so nothing was written.", path=source
                )


def _is_anothers(name: str, manifest: Manifest) -> bool:
    """Whether a subclass or a hook wrote this file, in a form of its own."""
    return name in manifest.files and manifest.files[name].role == ATTACHED


def _copy_other_files(source: str, manifest: Manifest, target: str) -> None:
    guards = {name for name in GUARD_FILES if name not in manifest.needed}
    ours = {name for name, file in manifest.files.items() if file.role in (TENSORS, PIECES, PLACES, INDEX)}
    for name in set(fs.files_in(source)) - ours - guards - {MANIFEST, PIN}:
        os.makedirs(os.path.dirname(os.path.join(target, name)), exist_ok=True)
        shutil.copyfile(os.path.join(source, name), os.path.join(target, name))


def _entry(source: str, key: str, rank: int = 0) -> Any:
    with open_checkpoint(source, wanted=key.__eq__, view=View(rank, own_entries=True)) as checkpoint:
        return build(checkpoint, {key: checkpoint.structure.by_label(checkpoint.root)[key]}, Placement("cpu"))[key]


def _for_trainer(source: str, manifest: Manifest, target: str) -> None:
    # Those that have a digest too are as they were built.
    as_built = _entry(source, BASE).keys() if BASE in manifest.entries else ()
    if CHANGED in manifest.entries and _entry(source, CHANGED).keys() - as_built:
        raise CheckpointError(
            "training has changed tensors that PEFT's file does not hold, so a plain Trainer would lose "
            "them. Resume it with the callback.",
            path=source,
        )
    shards = {each for name, file in manifest.files.items() if file.role == INDEX for each in manifest.holding(name)}
    for name, file in manifest.files.items():
        is_weights = file.role in (TENSORS, INDEX) and name not in shards
        if is_weights and not name.startswith((f"{STATE_FOLDER}/", f"{SECOND_PLACE}/")):
            os.makedirs(os.path.dirname(path := os.path.join(target, name.removesuffix(INDEX_SUFFIX))), exist_ok=True)
            tensors: dict[str, torch.Tensor] = {}
            for each in manifest.holding(name):
                tensors |= safetensors.torch.load_file(os.path.join(source, each))
            safetensors.torch.save_file(tensors, path, {"format": "pt"})
            shutil.copymode(os.path.join(target, TRAINER_STATE), path)
    if "model" in manifest.places and not os.path.lexists(path := os.path.join(target, WEIGHTS)):
        apart = {
            name: tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in _entry(source, "model").items()
        }
        safetensors.torch.save_file(apart, path, {"format": "pt"})
        shutil.copymode(os.path.join(target, TRAINER_STATE), path)
    for key in manifest.entries.keys() & {"optimizer", "scheduler", "scaler"}:
        torch.serialization.save(_entry(source, key), os.path.join(target, f"{key}.pt"))
    for rank in manifest.ranks_here:
        name = "rng_state.pth" if manifest.ranks == 1 else f"rng_state_{rank}.pth"
        torch.serialization.save(
            to_stock(_entry(source, RNG, rank), for_trainer=True, ranks=manifest.ranks), os.path.join(target, name)
        )


def _for_accelerate(source: str, manifest: Manifest, target: str) -> None:
    for key in manifest.entries:
        if key.startswith("dataloader"):
            if (own := _entry(source, key)["own"]) is not None:
                torch.serialization.save(own, os.path.join(target, key.replace("dataloader", "dl_state_dict") + ".bin"))
        elif key not in (*OWN_ENTRIES, "accelerator"):
            # Its safetensors loader refuses a tie that is written under both names.
            name = f"pytorch_{key}" if key.startswith("model") else key
            suffix = ".pkl" if key.startswith("custom") else ".pt" if key == "scaler" else ".bin"
            torch.serialization.save(_entry(source, key), os.path.join(target, name + suffix))
    for rank in manifest.ranks_here:
        state = to_stock(_entry(source, RNG, rank), for_trainer=False, ranks=manifest.ranks)
        torch.serialization.save(
            state | {"step": _entry(source, "accelerator", rank)["step"]},
            os.path.join(target, f"random_states_{rank}.pkl"),
        )
