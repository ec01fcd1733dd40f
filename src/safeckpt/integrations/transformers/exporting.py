"""What a Trainer writes for others to read: `save_model`, and pushes to the Hub."""

import json
import os
from datetime import timedelta
from typing import Any

import transformers.trainer
from transformers import PreTrainedModel

from safeckpt.api.converting import convert
from safeckpt.api.saving import save_exports
from safeckpt.core.parallel.wrappers import unwrap
from safeckpt.format.index import CONFIGS, WEIGHT_NAMES
from safeckpt.format.keys import SECRET
from safeckpt.format.manifest import INDEX
from safeckpt.layouts.detect import detect
from safeckpt.layouts.huggingface import holds_weights
from safeckpt.pretrained import adapters, embeddings
from safeckpt.pretrained.export import exports_of
from safeckpt.storage import fs
from safeckpt.storage.local.temporary import scratch_folder
from safeckpt.training.request import MODEL

ARGUMENTS = "training_args.json"
SHARD_SIZE = "50GB"  # as in transformers 5


def has_own_format(trainer: Any) -> bool:
    """Only the model knows how to write such a format."""
    model: Any = unwrap(trainer.model)
    return (
        isinstance(model, PreTrainedModel)
        and not adapters.has_adapters(model)
        and bool(vars(model).get("hf_quantizer") or type(model).save_pretrained is not PreTrainedModel.save_pretrained)
    )


def save_model(trainer: Any, folder: str, state: dict[str, Any] | None, timeout: timedelta) -> None:
    """On the ranks that save. If the weights are sharded and no `state` is given, on every rank."""
    if not has_own_format(trainer):
        original = not detect(folder).has_manifest
        save_exports(
            trainer.model if state is None else None,
            lambda: exports_of(trainer.model, state, original_format=original),
            folder,
            SHARD_SIZE,
            timeout=timeout,
        )
    if not trainer.args.should_save:
        return
    fs.make_folder(folder, durable=True)
    with scratch_folder(folder) as scratch:
        if has_own_format(trainer):
            model: Any = unwrap(trainer.model)
            model.save_pretrained(scratch, state_dict=None if state is None else dict(state), max_shard_size="1000GB")
        describe(trainer, scratch)
        committed = manifest.files if (manifest := detect(folder).manifest) else {}
        _copy(scratch, [name for name in fs.files_in(scratch) if name not in committed], folder)


def describe(trainer: Any, folder: str) -> None:
    """Write the tokenizer or processor, and the training arguments."""
    processor = trainer.processing_class
    if (processor := getattr(trainer.data_collator, "tokenizer", None) if processor is None else processor) is not None:
        processor.save_pretrained(folder)
    with open(os.path.join(folder, ARGUMENTS), "w", encoding="utf-8") as file:
        json.dump(_without_secrets(trainer.args.to_dict(), trainer.args.hub_token), file, indent=2)


def _without_secrets(value: Any, token: str | None) -> Any:
    if isinstance(value, dict):
        return {
            str(key): "<hidden>" if isinstance(item, str) and SECRET.search(str(key)) else _without_secrets(item, token)
            for key, item in value.items()
        }
    if isinstance(value, (list, tuple, set)):
        return [_without_secrets(item, token) for item in value]
    if isinstance(value, (str, os.PathLike)):
        return os.fsdecode(value).replace(token, "<hidden>") if token else os.fsdecode(value)
    # What an object prints of itself may hold anything.
    return value if isinstance(value, (int, float, type(None))) else f"<{type(value).__name__}>"


def _copy(source: str, names: list[str], target: str) -> None:
    for name in names:
        fs.copy(os.path.join(source, name), os.path.join(target, name), atomically=True)


def push_checkpoint(trainer: Any, folder: str) -> None:
    """As the Trainer's own, which pickles its arguments, token and all, into the folder that it uploads."""
    args, pushing = trainer.args, trainer.push_in_progress if trainer.is_world_process_zero() else None
    is_busy = pushing is not None and not pushing.is_done()
    if not trainer.is_world_process_zero() or args.hub_strategy == "end" or (is_busy and not args.hub_always_push):
        return
    if hasattr(trainer.callback_handler, "on_push_begin"):
        trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
    manifest = detect(folder).manifest
    indexes = {name for name, file in manifest.files.items() if file.role == INDEX} if manifest else set()
    published = set(fs.files_in(folder)).intersection((*WEIGHT_NAMES, *CONFIGS))
    _copy(folder, sorted(published - indexes), args.output_dir)
    if published & indexes or (manifest and MODEL in manifest.places and not holds_weights(folder)):
        convert(folder, args.output_dir, entry=MODEL, max_shard_size=SHARD_SIZE)
    if embeddings.is_embedding_model(unwrap(trainer.model)):
        convert(folder, args.output_dir)
    describe(trainer, args.output_dir)
    stock: Any = transformers.trainer
    upload = stock.hf_api().upload_folder if hasattr(stock, "hf_api") else stock.upload_folder
    where = (
        f"step {trainer.state.global_step}" if args.save_strategy == "steps" else f"epoch {int(trainer.state.epoch)}"
    )
    message = f"Training in progress, {where}"
    common = {"repo_id": trainer.hub_model_id, "token": args.hub_token, "revision": args.hub_revision}
    common["run_as_future"] = True
    jobs = [
        upload(folder_path=args.output_dir, commit_message=message, ignore_patterns=["_*", "checkpoint-*"], **common)
    ]
    if args.hub_strategy in ("checkpoint", "all_checkpoints"):
        name = "last-checkpoint" if args.hub_strategy == "checkpoint" else os.path.basename(folder)
        jobs.append(upload(folder_path=folder, path_in_repo=name, commit_message=f"{message}, checkpoint", **common))
    trainer.push_in_progress = stock.PushInProgress([*(pushing.jobs if pushing and is_busy else ()), *jobs])
