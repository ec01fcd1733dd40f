"""The commands that write a checkpoint from others. Each returns its exit status."""

import errno
import os
import sys
from typing import Any

import click

import safeckpt
from safeckpt.cli.options import OK, examples, usual_options
from safeckpt.cli.output import counted, say, show_json, working
from safeckpt.format.index import CONFIGS, WEIGHT_NAMES
from safeckpt.runtime.log import size_of
from safeckpt.storage import fs

_DTYPE = click.option("--dtype", metavar="DTYPE", help="Cast to float16, bfloat16, float32 or float64.")
_OVERWRITE = click.option("--overwrite", is_flag=True, help="Replace a checkpoint that is at DST.")


@click.command(
    epilog=examples(
        "safeckpt convert pytorch_model.bin model.safetensors",
        "safeckpt convert runs/a/checkpoint-500 weights/ --max-shard-size 5GB",
        "safeckpt convert last.ckpt out/ --entry state_dict --strip-prefix model.",
    )
)
@click.argument("src")
@click.argument("dst")
@click.option("--entry", metavar="NAME", help="Keep only this part, by its dotted path.")
@_DTYPE
@click.option("--strip-prefix", metavar="TEXT", multiple=True, help="Remove this from the start of keys. Repeatable.")
@click.option("--max-shard-size", metavar="SIZE", help="Write a folder of shards, such as of 5GB.")
@click.option("--stock-layout", is_flag=True, help="Write what a Trainer or Accelerate resumes without safeckpt.")
@click.option("--trust-pickle", is_flag=True, help="Open a pickle that is refused otherwise. This runs its code.")
@_OVERWRITE
@usual_options
def convert(src: str, dst: str, stock_layout: bool, overwrite: bool, as_json: bool, **options: Any) -> int:
    """Write any checkpoint as safetensors, and check the result.

    DST is a folder if it is one already, ends in a slash, or is to be sharded. SRC is never changed.
    """
    if not overwrite and not stock_layout:
        _refuse_taken(dst, src)
    if options["trust_pickle"]:
        sys.path.append(os.getcwd())  # where the project that wrote the pickle most likely has its classes
    with working("Converting"):
        safeckpt.convert(src, dst, layout="stock" if stock_layout else "safeckpt", progress=False, **options)
    return _report({"source": src}, dst, f"checked it against {src}", as_json=as_json, everything=stock_layout)


@click.command(
    epilog=examples(
        "safeckpt export runs/a/checkpoint-500 model/ --dtype bfloat16",
        "safeckpt export runs/a/global_step500 model/ --config hf://Qwen/Qwen2.5-0.5B",
        "safeckpt export runs/lora/checkpoint-500 model/ --merge-adapter",
    )
)
@click.argument("src")
@click.argument("dst")
@click.option("--entry", metavar="NAME", help="Where the weights are, by their dotted path. By default, the model.")
@_DTYPE
@click.option("--max-shard-size", metavar="SIZE", help="The largest file of weights. By default, 50GB.")
@click.option("--merge-adapter", is_flag=True, help="Fold a LoRA adapter into its base model.")
@click.option(
    "--config", metavar="FOLDER", help="Take the config, and what else SRC lacks, from here or hf://owner/name."
)
@click.option("--base", metavar="MODEL", help="An adapter's base model, if not the one that its config names.")
@_OVERWRITE
@usual_options
def export(src: str, dst: str, overwrite: bool, as_json: bool, **options: Any) -> int:
    """Write the model in any checkpoint as a folder that is ready to serve or upload.

    It has the weights, the configs and the tokenizer, and no training state. SRC is never changed.
    """
    if not overwrite:
        _refuse_taken(dst, src)
    with working("Exporting"):
        safeckpt.export(src, dst, progress=False, **options)
    return _report({"source": src}, dst, f"checked it against {src}", as_json=as_json, everything=True)


@click.command(
    epilog=examples(
        "safeckpt average runs/a/checkpoint-* averaged/",
        "safeckpt average a.ckpt b.ckpt mean.safetensors --weights 1,3",
    )
)
@click.argument("paths", metavar="SRC...", nargs=-1, required=True)
@click.argument("dst")
@click.option("--weights", metavar="NUMBERS", help="One for each SRC, with commas between. By default all count alike.")
@click.option("--entry", metavar="NAME", help="Where the weights are, by their dotted path. By default, the model.")
@_DTYPE
@click.option("--max-shard-size", metavar="SIZE", help="Write a folder of shards, such as of 5GB.")
@_OVERWRITE
@usual_options
def average(paths: list[str], dst: str, weights: str | None, overwrite: bool, as_json: bool, **options: Any) -> int:
    """Write the mean of several checkpoints' weights.

    DST is a folder if it is one already, ends in a slash, or is to be sharded. Integer tensors come from the last SRC.
    """
    try:
        shares = None if weights is None else [float(each) for each in weights.split(",")]
    except ValueError:
        raise click.UsageError("--weights takes numbers with commas between, such as 1,2,1.") from None
    if not overwrite:
        _refuse_taken(dst, paths[0])
    with working("Averaging"):
        safeckpt.average(paths, dst, weights=shares, progress=False, **options)
    return _report({"sources": paths}, dst, f"it is the mean of {counted(len(paths), 'checkpoint')}", as_json=as_json)


ALL = [convert, export, average]


def _report(sources: dict[str, Any], dst: str, fact: str, *, as_json: bool, everything: bool = False) -> int:
    files = _files_written(dst, everything=everything)
    if as_json:
        show_json(sources | {"path": dst, "files": files})
    else:
        say(f"Wrote {dst} ({counted(len(files), 'file')}, {size_of(sum(files.values()))}), and {fact}.")
    return OK


def _refuse_taken(dst: str, src: str) -> None:
    """A pickle may get its safetensors beside it."""
    is_beside = fs.real(dst) in (fs.real(src), fs.real(fs.parent(src) or os.curdir))
    if _holds_checkpoint(dst) or (not is_beside and not {*WEIGHT_NAMES, *CONFIGS}.isdisjoint(fs.names_in(dst))):
        raise FileExistsError(errno.EEXIST, "A checkpoint is there already. To replace it, pass --overwrite", dst)


def _holds_checkpoint(path: str) -> bool:
    replaced = (fs.join(path, name) for name in WEIGHT_NAMES if ".safetensors" in name)
    return any(map(fs.is_file, (path, *replaced)))


def _files_written(path: str, *, everything: bool) -> dict[str, int]:
    if everything:
        return {file: fs.size_of(file) or 0 for file in (fs.join(path, name) for name in fs.files_in(path))}
    return safeckpt.inspect(path).files if _holds_checkpoint(path) else {}
