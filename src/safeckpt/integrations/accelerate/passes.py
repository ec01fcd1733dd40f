"""The passes over one prepared loader. After a load, it finds out how the script gets back to its place.

A script may skip batches by `continue`, skip none, or go on with the next epoch. What it did before the save, and what
it does with the first batches after the load, tell these apart.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any, Protocol

from accelerate.utils import recursively_apply

from safeckpt.dataloader.reading import END
from safeckpt.dataloader.tracker import Tracker, length_of
from safeckpt.integrations.accelerate import script_loop
from safeckpt.runtime.log import logger


@dataclass
class Habits:
    """What the script has been seen to do with a loader. The names of the fields are stored in checkpoints."""

    most_ahead: int = 0
    """The most batches that it has taken with no backward pass or step in between. 0 if none has followed any."""
    epoch: int | None = None
    """Its own number for the latest pass."""
    length: int = 0
    """Of its latest whole pass, for a stream."""
    between: list[list[Any]] | None = None
    """The entry and the number of batches of each other loader's pass between the latest two of this one."""


@dataclass
class _Loaded:
    state: dict[str, Any]
    epoch: int | None
    """The script's number for the saved pass."""
    rewind: Callable[[], None]
    """Puts back what else the load had restored, such as the random state."""
    updates: int
    skipped_passes: int = 0
    was_epoch_read: bool = False
    has_ended_epoch: bool = False
    """Whether it has had the empty rest of an epoch that was saved at its last batch."""


class Script(Protocol):
    """What all of an Accelerator's loaders can see of the script."""

    updates: int
    """Grows with each backward pass and each step."""
    work: int
    """The same, and with a forward pass that is watched for."""

    def watching_forward(self) -> contextlib.AbstractContextManager[None]:
        """Within the block, a forward pass counts as work too."""

    def checkpoint(self) -> Callable[[], None]:
        """Returns what puts back the random state and the Accelerator's count of steps, as they are now."""

    def registered_epoch(self) -> int | None: ...

    def others_of(self, tracker: "PreparedTracker") -> dict[str, "PreparedTracker"]: ...


@dataclass
class _Log:
    """Of the other loaders' passes since this one's last batch."""

    passes: list[tuple["PreparedTracker", list[int]]] = field(default_factory=list)
    assumed: list[list[Any]] | None = None


class PreparedTracker(Tracker):
    def __init__(self, loader: Any, script: Script) -> None:
        self._script = script
        self.habits = Habits()
        self.loaded: _Loaded | None = None
        """From a load until the script has trained on a batch."""
        self._log = _Log()
        self._has_had_a_pass = False
        self._ahead = self._updates = 0
        super().__init__(loader)

    def _overrides(self) -> dict[str, Any]:
        def read(loader: Any) -> int:
            if self.loaded is not None:
                self.loaded.was_epoch_read = True
            return int(vars(loader)["iteration"])

        def write(loader: Any, epoch: int) -> None:
            vars(loader)["iteration"] = epoch

        return super()._overrides() | ({"iteration": property(read, write)} if self._epoch() is not None else {})

    def habits_to_save(self) -> dict[str, Any]:
        self._note_use()
        return asdict(self.habits)

    def after_load(self, habits: Habits) -> None:
        self.habits, self._log, self._has_had_a_pass = habits, _Log(), False
        self.loaded = _Loaded(self.state_dict(), habits.epoch, self._script.checkpoint(), self._script.updates)

    def skip(self, count: int) -> None:
        """The script has said where it wants to go on."""
        if self.loaded is not None and not count and self._is_at_last_batch:
            self._end_epoch()
        self.go_on_after(count)
        self.loaded = None

    @property
    def _is_at_last_batch(self) -> bool:
        return self._pending is not None and self._pending.exhausted

    def iterate(self) -> Iterator[Any]:
        epoch, loaded, script = script_loop.epoch(), self.loaded, self._script
        was_epoch_read, taken = loaded is not None and loaded.was_epoch_read, [0]
        self._note_start()
        batches = self._iterate() if loaded is None else self._first_pass(loaded, epoch)
        try:
            for batch in batches:
                if not taken[0]:
                    self.habits.epoch = epoch
                    for other in script.others_of(self).values():
                        other._log.passes.append((self, taken))
                taken[0], self._log.passes, self._has_had_a_pass = taken[0] + 1, [], True
                self._ahead, self._updates = self._ahead + (self.loaded is None), script.updates
                if self._positions and self._positions[-1].exhausted:
                    self.habits.length = self._positions[-1].taken
                yield batch
                self._note_use()
        except GeneratorExit:
            self._note_use()
            batches.close()
            if loaded is not None and taken[0] == 1 and script.updates == loaded.updates:  # a look at one batch
                self._rewind(loaded)
                loaded.rewind()
                loaded.was_epoch_read = was_epoch_read
            raise
        finally:
            self._ahead = 0

    def _note_use(self) -> None:
        if self._ahead and self._script.updates != self._updates:
            self.habits.most_ahead, self._ahead = max(self.habits.most_ahead, self._ahead), 0

    def _note_start(self) -> None:
        if not self._has_had_a_pass or self.loaded is not None:
            return
        names = {id(tracker): name for name, tracker in self._script.others_of(self).items()}
        passes = [[names[id(other)], taken[0]] for other, taken in self._log.passes if id(other) in names]
        if self._log.assumed is not None and {each[0] for each in self._log.assumed} != {each[0] for each in passes}:
            logger.warning(
                "The resume may not be exact. The script went on with a new epoch, and other loaders run between its "
                "epochs than was assumed, which changes the random numbers."
            )
        self.habits.between, self._log.assumed = passes, None

    def _end_epoch(self) -> None:
        """The script leaves out what followed the saved epoch, such as an evaluation, whose loader draws a seed."""
        others, passes = self._script.others_of(self), self.habits.between
        if passes is None:  # the first epoch, so only the script's code can tell
            unused = {name: other.loader for name, other in others.items() if not other._has_run}
            passes = [[name, length_of(each) or 1] for name, each in unused.items() if script_loop.uses(each)]
            self._log.assumed = passes
        for name, count in passes:
            if name in others:
                others[name].loaded = None
                with contextlib.closing(others[name]._iterate()) as batches:
                    is_whole = count == length_of(others[name].loader)
                    for _ in batches if is_whole else islice(batches, count):
                        pass
        self.go_on_after(0)

    def _rewind(self, loaded: _Loaded) -> None:
        self.loaded = None
        self.load_state_dict(loaded.state)
        self.loaded = loaded

    def _epochs_ahead(self, loaded: _Loaded, epoch: int | None) -> int | None:
        """How far the script is ahead of the saved pass, if that shows."""
        saved, now = loaded.state["epoch"] or 0, self._epoch() or 0
        if loaded.skipped_passes:
            return None
        if saved != now:  # it has called set_epoch
            return int(now - saved) + (self._pending is None)
        if epoch is not None and loaded.epoch is not None:
            return epoch - loaded.epoch
        return int(self._pending is None) if loaded.was_epoch_read or self._script.registered_epoch() == now else None

    def _first_pass(self, loaded: _Loaded, epoch: int | None) -> Generator[Any, None, None]:
        if loaded.skipped_passes:
            loaded.rewind()
        ahead = None if loaded.has_ended_epoch else self._epochs_ahead(loaded, epoch)
        place, saved_epoch = self.pending, loaded.state["epoch"] or 0
        if self._is_at_last_batch and ahead == 0:
            # Its pass is empty, so that the code after the loop runs. The script may still skip it in the next.
            yield from self._iterate()
            self.after_load(self.habits)
            assert self.loaded is not None
            self.loaded.has_ended_epoch = True
            return
        if self._is_at_last_batch:
            self._end_epoch()
            place, saved_epoch = 0, saved_epoch + 1
        elif place and (ahead or 0) > 0:
            self.go_on_after(0)
            self.loader.set_epoch(saved_epoch + (ahead or 0))
            place = 0
        if (ahead or 0) < 0 or loaded.skipped_passes:  # it counts its epochs from the start again
            self.loader.set_epoch(saved_epoch)
        # Such a loop may skip whole passes too.
        whole_passes = saved_epoch - loaded.skipped_passes if ahead is None or ahead < (place == 0) else 0
        length = length_of(self.loader) or self.habits.length
        most = length if whole_passes > 0 and length else place
        if self.habits.most_ahead and most:
            yield from self._probing(loaded, most, place, skips_all=whole_passes > 0 and not loaded.has_ended_epoch)
        else:
            self.loaded = None
            yield from self._iterate()

    def _probing(self, loaded: _Loaded, most: int, place: int, *, skips_all: bool) -> Generator[Any, None, None]:
        """Go on from the saved place. If the script drops those batches, give it the first again until it uses one."""
        script, state, rewind = self._script, self.state_dict(), self._script.checkpoint()
        was_left = self._pending is not None and not self._pending.is_open
        work, handed, batches = script.work, 0, self._iterate()
        with contextlib.ExitStack() as watching:
            watching.enter_context(script.watching_forward())
            first, before_use = END, rewind
            while handed < min(self.habits.most_ahead, most + 1) and script.work == work:
                if (batch := next(batches, END)) is END:
                    break
                if not handed:
                    first, before_use = _copy_of(batch), script.checkpoint()
                handed += 1
                yield batch
            if script.work == work and 0 < handed <= most and self.habits.most_ahead <= most:
                if handed > 1 or was_left:
                    batches.close()
                    self.load_state_dict(state)
                    rewind()
                    self.go_on_after(place)
                    first = next(batches := self._iterate(), END)
                    before_use = script.checkpoint()
                while first is not END and script.work == work and handed < most + (not skips_all):
                    before_use()
                    handed += 1
                    self.loaded = None if handed > most else loaded
                    yield _copy_of(first)
                if skips_all and script.work == work:
                    batches.close()
                    loaded.skipped_passes += 1
                    self._rewind(loaded)
                    return
        self.loaded = None
        yield from batches


def _copy_of(batch: Any) -> Any:
    """The script may change a batch before it drops it."""
    return recursively_apply(lambda tensor: tensor.clone(), batch)
