"""`load` and `load_into`."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from typing import Any

from torch import nn

from safeckpt.core import containers
from safeckpt.core.parallel.pipeline import modules_of
from safeckpt.core.rebuild import Rebuilder
from safeckpt.core.tensors.devices import MapLocation, Placement, rank_and_count
from safeckpt.distributed.pipeline.loading import names_in_stages
from safeckpt.distributed.rank_groups import DEFAULT_TIMEOUT, index_if_distributed, joined_ranks, on_each
from safeckpt.errors import CorruptCheckpointError, some_of
from safeckpt.layouts.base import View
from safeckpt.layouts.files.opener import Wanted
from safeckpt.layouts.opening import open_checkpoint, under
from safeckpt.restore import round_robin
from safeckpt.restore.locating import Subtree
from safeckpt.restore.modules import fit_of
from safeckpt.restore.plan import LoadReport, Plan
from safeckpt.restore.targets import can_be_filled, plan_target
from safeckpt.runtime.log import logger
from safeckpt.runtime.progress import shown
from safeckpt.storage.locations import PathOrFile, StorageOptions, resolve, retrying_paths
from safeckpt.tensorio.read.checkpoint import Checkpoint
from safeckpt.tensorio.read.materialize import read_values

_UNPICKLER_ARGUMENTS = ("encoding", "errors", "fix_imports", "buffers")


def load(
    f: PathOrFile,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    keys: str | Iterable[str] | None = None,
    verify: bool = True,
    mmap: bool | None = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
    weights_only: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Load a checkpoint, in place of `torch.load`.

    Args:
        f: A file, a folder, an index, a URL of one, `hf://owner/name[@revision][/file]`, or a binary file object.
            It may be safeckpt's, plain safetensors, or from `torch.save`.
        map_location: By default, what was saved from the CPU stays there, and what was saved from an
            accelerator goes to `local_device()`. Takes every form that `torch.load` does, and "local".
        keys: Dotted names, subtrees or glob patterns. Only these are read, and they keep their places.
        verify: False skips the checksums.
        mmap: Leave CPU tensors in the file. They are verified up front unless `verify` is False, and
            the process crashes if the file is later truncated. By default tensors own their memory.
        progress: As for `save`.
        storage_options: As for `save`.

    The other arguments are those of `torch.load`. None of them unlocks pickle.

    Raises:
        CorruptCheckpointError: The checkpoint is damaged.
        MismatchError: One of `keys` matches nothing.
        UnsafePickleError: It is a pickle that needs more than torch's restricted loader allows.
        UnsupportedValueError: It needs a class that this process has not imported or registered.
    """
    for name in pickle_load_args:
        if name not in _UNPICKLER_ARGUMENTS:
            raise TypeError(f"load() got an unexpected keyword argument {name!r}")
    chosen = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
    if chosen is not None and not all(isinstance(key, str) for key in chosen):
        raise TypeError("keys takes strings: dotted names such as 'optimizer.state.0', or glob patterns.")
    encoding = pickle_load_args.get("encoding", "utf-8")
    f = resolve(f, storage_options)

    def attempt() -> Any:
        with open_checkpoint(
            f, verify=verify, wanted=_reached_by(chosen), encoding=encoding, view=_own_view()
        ) as checkpoint:
            structure = round_robin.with_true_order(checkpoint).structure
            root = checkpoint.root if chosen is None else structure.selected(chosen)
            wanted = range(len(checkpoint.entries)) if chosen is None else sorted(structure.entries_under([root]))
            with shown("Loading", f, progress):
                values = read_values(checkpoint, wanted, Placement(map_location), mmap=bool(mmap), verify=verify)
        return Rebuilder(checkpoint.name, structure.tree, checkpoint.entries, values).build(root)

    return retrying_paths(attempt, f)


def _own_view() -> View:
    return View(rank=rank_and_count()[0])


def _reached_by(keys: list[str] | None) -> Wanted | None:
    if keys is None:
        return None
    starts = [re.split(r"[*?\[]", key)[0] for key in keys]
    patterns = [start for start, key in zip(starts, keys, strict=True) if start != key]
    return lambda entry: any(start.partition(".")[0] == entry for start in starts) or entry.startswith(tuple(patterns))


def load_into(
    target: Any,
    f: PathOrFile,
    *,
    entry: str | None = None,
    strict: bool = True,
    verify: bool = True,
    map_location: MapLocation = None,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> LoadReport:
    """Load a checkpoint into objects that already exist, streaming into their own tensors.

    Args:
        target: A module, wrapped or not; a pipeline's stages; an optimizer; anything else with `state_dict` and
            `load_state_dict`; a tensor; or containers of these, at any depth, which are filled in place too.
        f: As for `load`.
        entry: The dotted path of the part to load. Needed only where several parts fit.
        strict: False allows missing and unexpected keys, and reports them. Wrong shapes, and loading
            nothing at all, are errors even then.
        verify: False skips the checksums.
        map_location: Where tensors go that have no device yet: those on the meta device, and plain values.
        progress: As for `save`.
        storage_options: As for `save`.
        timeout: As for `save`. If `target` is sharded, every rank must make this call, and reads its own part.

    Raises:
        MismatchError: The checkpoint does not fit. It lists all that differs, and nothing was changed. Or a saved
            value did not arrive, and the message says that the target is partly written.
        CorruptCheckpointError: The checkpoint is damaged. The message says if the target is partly written.
    """
    if not can_be_filled(target):
        raise TypeError(
            "load_into(target, f) takes a module, an optimizer, another object with load_state_dict, or a dict "
            f"of them, not this {type(target).__name__}. To get the state itself, use load."
        )
    if callable(map_location):
        raise TypeError("load_into takes a device or a dict as map_location, not a function.")
    call, state_index = "the load into sharded state", index_if_distributed(target)
    f = resolve(f, storage_options)
    with joined_ranks(state_index.is_partitioned(as_target=True), timeout, call) as ranks, ExitStack() as files:
        staged = names_in_stages(state_index, ranks, call)

        def open_with(wanted: Wanted) -> AbstractContextManager[Checkpoint]:
            return open_checkpoint(f, verify=verify, wanted=wanted, view=_own_view())

        def checked_plan() -> Plan:
            checkpoint = files.enter_context(open_with(under(entry) or _needed_by(target)))
            rivals: list[str] = []
            if isinstance(target, nn.Module) and not entry:
                checkpoint, rivals = _best_entries(target, checkpoint, open_with, files)
            plan = Plan(round_robin.with_true_order(checkpoint), Placement(map_location), files, strict=strict)
            plan.names_in_stages = staged
            if rivals:
                plan.warn(
                    f"the model's weights were loaded, though {some_of(rivals)} would fit as well. For those, pass "
                    f"entry={rivals[0]!r}."
                )
            plan_target(plan, target, Subtree(checkpoint.structure.subtree(entry or ""), entry or ""))
            plan.check()
            return plan

        plan = on_each(ranks, call, checked_plan)
        with shown("Loading", f, progress):
            ranks.run_on_all(call, plan.read)
        ranks.run_on_all(call, plan.complete)
        ranks.run_on_all(call, plan.confirm)
    if plan.report.ignored:
        logger.info("%s: the target has no use for %s.", plan.checkpoint.name, some_of(plan.report.ignored))
    return plan.report


def _best_entries(
    module: nn.Module,
    opened: Checkpoint,
    open_with: Callable[[Wanted], AbstractContextManager[Checkpoint]],
    files: ExitStack,
) -> tuple[Checkpoint, list[str]]:
    """Of a training checkpoint, only the model is open. Returns it with the entries that fit best, and any as good."""
    is_run = opened.manifest is not None
    others = [key for key, node in opened.structure.by_label(opened.root).items() if node is None] if is_run else []
    if not others:
        return opened, []
    fit = fit_of(module)
    fits = {}
    for key in others:
        try:
            with open_with(key.__eq__) as other:
                fits[key] = fit(other)
        except CorruptCheckpointError as error:  # the weights may be all that is wanted of a damaged checkpoint
            logger.warning("%r could not be compared with the target: %s", key, error)
    own, best = fit(opened), max(fits.values(), default=(0, 0))
    chosen = [key for key in fits if fits[key] == best and any(best)]
    if best > own:
        return files.enter_context(open_with(chosen.__contains__)), []
    return opened, chosen if best == own else []


def _needed_by(target: Any) -> Wanted:
    if modules_of(target):
        return lambda entry: entry.startswith("model")
    if (items := containers.items_of(target)) is not None:
        return lambda entry: entry in items or entry.startswith("model")
    return lambda entry: not entry.startswith("model")
