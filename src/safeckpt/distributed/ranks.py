"""The ranks of a job, talking in JSON over a gloo group of their own. A lone process is a group of one."""

import json
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from safeckpt import errors
from safeckpt.core.internals import groups
from safeckpt.core.tensors.devices import rank_and_count
from safeckpt.distributed.rendezvous import meet, ranks_called
from safeckpt.errors import CheckpointError

T = TypeVar("T")

# How long the ranks that have noticed a loss wait to hear from each other.
_ROLL_CALL_SECONDS = 3.0
# So that a forked child never collects a group, whose threads it lacks and would wait for.
_connected: set["Ranks"] = set()


class RanksLostError(CheckpointError):
    """The ranks can no longer agree on anything."""


class Ranks:
    """Every rank makes the same calls in the same order, from one thread at a time."""

    def __init__(self, timeout: timedelta, *, alone: bool = False, call: str = "the start of the run") -> None:
        self.rank, self.count = (0, 1) if alone else rank_and_count()
        self.node_ranks = list(range(self.count))
        """The ranks that see the same folder as this one: all, unless each node saves to its own disk."""
        self._timeout = timeout
        self._group: Any = None
        self._latest_works: deque[Any] = deque(maxlen=4)
        self._lost = "The ranks have parted."
        if self.count == 1:
            return
        try:
            self._store = groups.default_store()
            self._roll, absent = meet(call, self._store, self.rank, self.count, timeout.total_seconds())
            if absent is None:
                # Not `new_group`, whose keys are numbered anew after a restart, and so meet those of dead ranks.
                keys = dist.PrefixStore(f"{self._roll}gloo", self._store)  # type: ignore[attr-defined]
                self._group = dist.ProcessGroupGloo(keys, self.rank, self.count, timeout)
                _connected.add(self)
        except RuntimeError as error:
            raise RanksLostError(
                f"The ranks could not connect for {call} ({error}). If none has failed, set GLOO_SOCKET_IFNAME to a "
                "network interface on which the hosts reach each other."
            ) from error
        if absent is not None:
            raise RanksLostError(
                f"{ranks_called(absent)} did not join {call} within {timeout.total_seconds():g} seconds. Every rank "
                "must make this call, not rank 0 alone: take it out from under `if rank == 0`. If a rank is only "
                "slow, raise timeout=."
            )

    def _talking(self, call: str, action: Callable[[], T]) -> T:
        if self._group is None:
            raise RanksLostError(self._lost)
        started = time.monotonic()
        try:
            return action()
        except RuntimeError as error:
            cause = str(error)
        self._give_up(call, cause, time.monotonic() - started)  # out here, no traceback holds the connections open
        raise RanksLostError(self._lost)

    def announce(self, call: str, numbers: list[int]) -> list[int]:
        """Rank 0's `numbers`. The others pass as many, and they are ignored."""
        self.spread(call, row := torch.tensor(numbers, dtype=torch.int64, device="cpu"))
        return row.tolist()

    def send(self, call: str, data: Tensor, to: int) -> None:
        self._talking(call, lambda: self._finish(self._group.send([data], to, 0)))

    def receive(self, call: str, out: Tensor, sender: int) -> None:
        self._talking(call, lambda: self._finish(self._group.recv([out], sender, 0)))

    def spread(self, call: str, data: Tensor) -> None:
        """Overwrite `data` with rank 0's."""
        if self.count > 1:
            self._talking(call, lambda: self._finish(self._group.broadcast(data, 0)))

    def exchange(self, call: str, value: Any = None) -> list[Any]:
        """Every rank's `value`. `call` says what this is for, and must be the same on all of them."""
        if self.count == 1:
            return [value]
        said = self._talking(call, lambda: self._all_gather(call, value))
        if strays := [rank for rank, (theirs, _) in enumerate(said) if theirs != said[0][0]]:
            self._lost = (
                f"Rank 0 is at {said[0][0]}, and rank {strays[0]} at {said[strays[0]][0]}. Every rank must make the "
                "same calls with the same step: none of them belongs under `if rank == 0`."
            )
            self.close()
            raise RanksLostError(self._lost)
        return [value for _, value in said]

    def distinct(self, call: str, keys: Sequence[str], value: Any) -> dict[str, Any]:
        """By key, the `value` of the first rank that has it. `keys` are those of all ranks, and only the first send."""
        firsts = {key: rank for rank, key in reversed(list(enumerate(keys)))}
        said = self.exchange(call, value if firsts[keys[self.rank]] == self.rank else None)
        return {key: said[firsts[key]] for key in keys}

    def greatest(self, call: str, flags: list[int]) -> list[int]:
        """Each flag's greatest value on any rank. While all are zero, this takes one round."""
        raised = filter(None, self.exchange(call, flags if any(flags) else None))
        return list(map(max, zip(flags, *raised, strict=True)))

    def run_on_all(self, call: str, action: Callable[[], Any]) -> list[Any]:
        """What `action` returns on each rank. If it raises on one, all raise, and the others name that rank."""
        try:
            result = action()
        except Exception as error:
            try:
                self.exchange(call, {"error": _described(error)})
            except RanksLostError as lost:
                raise error from lost
            raise
        outcomes = self.exchange(call, None if result is None else {"result": result})
        for rank, outcome in enumerate(outcomes):
            if outcome and "error" in outcome:
                raise _rebuilt(rank, outcome["error"])
        return [outcome and outcome["result"] for outcome in outcomes]

    @property
    def is_connected(self) -> bool:
        return self.count == 1 or self._group is not None

    @property
    def leads(self) -> bool:
        return self.rank == self.node_ranks[0]

    def run_on_first(self, call: str, action: Callable[[], Any]) -> Any:
        """Run `action` on the first rank of each node. Its result goes to that node, and its failure to all."""
        return self.run_on_all(call, action if self.leads else lambda: None)[self.node_ranks[0]]

    def others_come(self, call: str, patience: float) -> bool:
        """Whether other ranks make this call too, or rank 0 alone. All that make it get the same answer.

        `call` must differ from all earlier ones. Rank 0 waits for `patience` seconds at most.
        """
        if self.count == 1:
            return False
        key, deadline = f"{self._roll}{xxhash.xxh3_128_hexdigest(os.fsencode(call))}", time.monotonic() + patience
        while not self.rank and time.monotonic() < deadline and not self._store.check([key]):
            time.sleep(0.01)
        return bool(self._store.compare_set(key, "", "all" if self.rank else "alone") == b"all")

    def _all_gather(self, call: str, value: Any) -> list[Any]:
        text = b"" if value is None else json.dumps(value).encode()
        heads = self._share(torch.tensor([xxhash.xxh32_intdigest(call.encode()), len(text)], device="cpu"))
        if (heads[:, 0] == heads[0, 0]).all():
            return [(call, json.loads(each) if each else None) for each in self._texts(text, heads[:, 1].tolist())]
        text = json.dumps(call).encode()
        sizes = self._share(torch.tensor([len(text)], device="cpu"))[:, 0].tolist()
        return [(json.loads(each), None) for each in self._texts(text, sizes)]

    def _texts(self, own: bytes, sizes: list[int]) -> list[bytes]:
        """Not padded, since a few ranks may say a lot. The usual step of training says nothing, and sends nothing."""
        if not any(sizes):
            return [b""] * self.count
        data = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        parts = data.split(sizes)
        parts[self.rank].numpy().data[:] = own
        if self.rank == 0:
            for work in [self._group.recv([parts[rank]], rank, 0) for rank in range(1, self.count) if sizes[rank]]:
                self._finish(work)
        elif own:
            self._finish(self._group.send([parts[self.rank]], 0, 0))
        self._finish(self._group.broadcast(data, 0))
        return [part.numpy().tobytes() for part in parts]

    def _share(self, row: Tensor) -> Tensor:
        """Through rank 0, since gloo's own all-gather takes as many hops as there are ranks."""
        table = row.new_empty(self.count, len(row))
        # The group's own methods still work if the user destroys the default group under a save in flight.
        options = dist.GatherOptions()
        options.rootRank = 0
        self._finish(self._group.gather([list(table)] if self.rank == 0 else [], [row], options))
        self._finish(self._group.broadcast(table, 0))
        return table

    def _finish(self, work: Any) -> None:
        # Were gloo's thread the last to hold it, freeing its tensors would need the GIL. Older torch holds that
        # while it joins the thread, as a group is destroyed.
        self._latest_works.append(work)
        work.wait()

    def _give_up(self, call: str, cause: str, waited: float) -> None:
        self.close()  # which tells the ranks that are still waiting
        who = ranks_called(self._absent())
        if waited < (seconds := self._timeout.total_seconds()):
            why = "it has failed, has ended, or has given up waiting. Its own log says why."
        else:
            why = (
                f"it has failed, or did not make this call within {seconds:g} seconds. Every rank must make the same "
                "calls; if one is only slow, raise timeout=."
            )
        self._lost = f"{who} did not join {call}: {why} gloo said: {cause}"

    def _absent(self) -> list[int]:
        absent, deadline = list(range(self.count)), time.monotonic() + _ROLL_CALL_SECONDS
        try:
            self._store.set(f"{self._roll}left-{self.rank}", "here")
            while absent and time.monotonic() < deadline:
                time.sleep(_ROLL_CALL_SECONDS / 10)
                absent = [rank for rank in absent if not self._store.check([f"{self._roll}left-{rank}"])]
        except RuntimeError:  # the store has gone with its host
            return []
        return absent

    def close(self) -> None:
        self._group = None
        _connected.discard(self)
        self._latest_works.clear()  # which hold the connections open


def digest_of(value: Any) -> str:
    """What a rank says in the place of a long value that many others have too."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def _described(error: Exception) -> dict[str, Any]:
    if isinstance(error, OSError) and error.errno is not None:
        return {"errno": error.errno, "text": error.strerror, "path": error.filename and str(error.filename)}
    if isinstance(error, CheckpointError) and vars(errors).get(type(error).__name__) is type(error):
        return {"class": type(error).__name__, "text": error.reason, "fields": error.fields}
    return {"text": repr(error)}


def _rebuilt(rank: int, error: dict[str, Any]) -> Exception:
    """The same kind of error, so that one handler serves on every rank."""
    if "errno" in error:
        return OSError(error["errno"], f"On rank {rank}: {error['text']}", *filter(None, [error["path"]]))
    rebuilt: Exception = vars(errors)[error.get("class", "CheckpointError")](error["text"], **error.get("fields", {}))
    rebuilt.args = (f"On rank {rank}: {rebuilt}",)
    return rebuilt
