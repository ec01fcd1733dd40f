"""The passes over one prepared loader. After a load, it finds out how the script gets back to its place.

The first pass starts at the saved batch. If the script drops that one unused, it is skipping by itself, and gets the
epoch's real batches up to the saved one. A pass in which nothing is trained leaves the saved place for the next.
"""

import contextlib
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, Protocol

from torch import Tensor

from safeckpt.core.containers import nearest_to
from safeckpt.dataloader.tracker import Tracker, length_of
from safeckpt.integrations.accelerate import script_loop
from safeckpt.runtime.log import logger

Batches = Generator[Any, None, None]


@dataclass
class Habits:
    """What the script has been seen to do with a loader. The names of the fields are stored in checkpoints."""

    most_ahead: int = 0
    """The most batches that it has taken with no backward pass or step in between. 0 if none has followed any."""
    epoch: int | None = None
    """Its own number for the latest pass."""
    length: int = 0
    """How many batches it took in the training pass before that."""
    epochs: int = 0
    """How many training passes it has ended."""
    has_idle_passes: bool = False
    """Whether it goes through the loader without training, between passes in which it trains."""
    has_moved_on: bool = False
    """Whether another loader's pass had begun since the latest batch."""
    between: list[list[Any]] | None = None
    """The entry and the length of each other loader's pass between two of this one. Empty if that has varied."""


@dataclass
class _Loaded:
    state: dict[str, Any]
    epoch: int | None
    """The script's number for the saved pass."""
    rewind: Callable[[], None]
    """Puts back what else the load had restored, such as the random state."""
    updates: int
    unused: list[str]
    """The other loaders that had not run yet."""
    dropped_passes: int = 0
    was_epoch_read: bool = False


@dataclass
class _Pass:
    taken: int = 0
    has_trained: bool = False


class Script(Protocol):
    """What all of an Accelerator's loaders can see of the script."""

    is_unaware: bool
    """Whether `install` has attached the plugin, so that the script was written for a plain Accelerator."""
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


class PreparedTracker(Tracker):
    def __init__(self, loader: Any, script: Script) -> None:
        self._script = script
        self.habits = Habits()
        self.loaded: _Loaded | None = None
        """From a load until the script has trained on a batch."""
        self._latest: _Pass | None = None
        self._since_last_batch: list[tuple[PreparedTracker, _Pass]] = []
        self._assumed: set[str] | None = None
        """The loaders that were run through in the place of the script, at the end of the saved epoch."""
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

    # Watching the script

    def iterate(self) -> Iterator[Any]:
        epoch, script, this = script_loop.epoch(), self._script, _Pass()
        if self.loaded is not None and self.loaded.updates != script.updates and self._latest is not None:
            self.loaded = None
        loaded = self.loaded
        was_epoch_read = loaded is not None and loaded.was_epoch_read
        if loaded is None and self._latest is not None:
            self._note_end_of(self._latest)
        batches = self._iterate() if loaded is None else self._first_pass(loaded, epoch)
        try:
            for batch in batches:
                if not this.taken:
                    self.habits.epoch, self._latest = epoch, this
                    for other in script.others_of(self).values():
                        other._since_last_batch.append((self, this))
                this.taken, self._since_last_batch = self._positions[-1].taken if self._positions else 1, []
                self._ahead, self._updates = self._ahead + (self.loaded is None), script.updates
                yield batch
                self._note_use()
        except GeneratorExit:
            self._note_use()
            batches.close()
            if loaded is not None and self.taken_since_resume == 1 and script.updates == loaded.updates:
                self._put_back(loaded)  # it has only looked at a batch
                loaded.rewind()
                loaded.was_epoch_read = was_epoch_read
            raise
        finally:
            self._ahead = 0
            if self.loaded is not None:
                self.loaded.was_epoch_read = was_epoch_read

    def _note_use(self) -> None:
        if self._latest is not None and self._script.updates != self._updates:
            self.habits.most_ahead, self._ahead = max(self.habits.most_ahead, self._ahead), 0
            self._latest.has_trained, self._updates = True, self._script.updates
            self.loaded = None

    def _note_end_of(self, latest: _Pass) -> None:
        habits, names = self.habits, {tracker: name for name, tracker in self._script.others_of(self).items()}
        if not latest.has_trained:
            habits.has_idle_passes = habits.most_ahead > 0
            return
        passes = [[names[other], each.taken] for other, each in self._since_last_batch if other in names]
        if self._assumed not in (None, {each[0] for each in passes}):
            self._assumed = None
            logger.warning(
                "The resume may not be exact. The script went on with a new epoch, and other loaders run between its "
                "epochs than was assumed, which changes the random numbers."
            )
        habits.epochs += 1
        habits.length, habits.between = latest.taken, passes if habits.between in (None, passes) else []

    def habits_to_save(self) -> dict[str, Any]:
        if self._positions and self._positions[-1].is_open:
            self._note_use()
        return asdict(self.habits) | {"has_moved_on": bool(self._since_last_batch)}

    # After a load

    def after_load(self, habits: Habits) -> None:
        self.habits, self._latest, self._assumed = habits, None, None
        habits.epochs += bool(habits.most_ahead and (self._pending is None or self._is_at_end))  # the saved one
        script = self._script
        unused = [name for name, other in script.others_of(self).items() if not other._has_run]
        self.loaded = _Loaded(self.state_dict(), habits.epoch, script.checkpoint(), script.updates, unused)

    def skip(self, count: int) -> None:
        """The script has said where it wants to go on."""
        if self.loaded is not None and not count and self._is_at_end:
            self._end_epoch()
        self.go_on_after(count)
        self.loaded = None

    @property
    def _is_at_end(self) -> bool:
        """Whether the saved pass had all of its batches, or as many as the script takes in an epoch."""
        return self._pending is not None and (self._pending.exhausted or self._pending.taken == self.habits.length)

    def _end_epoch(self) -> None:
        """The script leaves out what followed the saved epoch, such as an evaluation, whose loader draws a seed."""
        assert self.loaded is not None
        others, passes = self._script.others_of(self), self.habits.between
        if self.habits.has_moved_on:
            passes = []
        elif passes is None:  # the first epoch, so only the script's code can tell
            unused = {name: other.loader for name, other in others.items() if name in self.loaded.unused}
            passes = [[name, length_of(each) or 1] for name, each in unused.items() if script_loop.uses(each)]
        for name, count in passes:
            # Unless the script has got to that one by itself, as when it zips the two.
            if name in others and (others[name]._latest is None or self.loaded.dropped_passes):
                others[name].loaded = None
                with contextlib.closing(others[name]._iterate()) as batches:
                    for _ in batches if count == length_of(others[name].loader) else islice(batches, count):
                        pass
        self._assumed = {each[0] for each in passes} or None
        self.go_on_after(0)

    def _put_back(self, loaded: _Loaded) -> None:
        self.loaded = None
        self.load_state_dict(loaded.state)
        self.loaded, self._latest = loaded, None

    def _epochs_ahead(self, loaded: _Loaded, epoch: int | None) -> int | None:
        """How far the script is ahead of the saved pass, if that shows."""
        saved, now = loaded.state["epoch"] or 0, self._epoch() or 0
        if saved != now:  # it has called set_epoch
            return int(now - saved)
        return epoch - loaded.epoch if epoch is not None and loaded.epoch is not None else None

    def _counts_on_empty_pass(self, loaded: _Loaded, ahead: int | None) -> bool:
        """Whether it takes up the saved epoch again, which has no batch left. Without the plugin it would repeat it."""
        if self._pending is None or not self._pending.exhausted or loaded.dropped_passes or ahead not in (None, 0):
            return False
        if loaded.was_epoch_read:
            return True
        saved = loaded.state["epoch"]
        # Any loop may start at epoch 0.
        is_same = (ahead == 0 and saved) or self._script.registered_epoch() == saved
        if is_empty := not self._script.is_unaware and bool(is_same or not self.habits.most_ahead):
            logger.warning(
                "The checkpoint was saved on the last batch of an epoch, so this pass is empty. That is right for a "
                "loop that takes that epoch up again. Any other would lose an epoch."
            )
        return is_empty

    def _first_pass(self, loaded: _Loaded, epoch: int | None) -> Batches:
        if loaded.dropped_passes:
            loaded.rewind()
        ahead, saved_epoch = self._epochs_ahead(loaded, epoch), loaded.state["epoch"] or 0
        is_empty = self._counts_on_empty_pass(loaded, ahead)
        if ahead is not None and (ahead < 0 or loaded.dropped_passes):  # it counts its epochs from the start again
            self.loader.set_epoch(saved_epoch)
        if self._is_at_end and not is_empty:
            self._end_epoch()
        elif self.pending and (ahead or 0) > 0 and not loaded.dropped_passes:
            self.go_on_after(0)
            self.loader.set_epoch(saved_epoch + (ahead or 0))
        if is_empty or not self.habits.most_ahead or (not self.pending and self.habits.has_idle_passes):
            self.loaded = None
            yield from self._iterate()
            return
        with self._script.watching_forward():
            yield from self._watched_pass(
                loaded, may_drop_all=loaded.dropped_passes < self.habits.epochs and ahead != 0
            )

    def _watched_pass(self, loaded: _Loaded, *, may_drop_all: bool) -> Batches:
        script, state, rewind, place = self._script, self.state_dict(), self._script.checkpoint(), self.pending
        goes_on, most_ahead = self._pending is not None and self._pending.is_open, self.habits.most_ahead
        work, updates, handed, batches = script.work, script.updates, 0, self._iterate()
        first: Callable[[], object] = object
        for batch in islice(batches, most_ahead if place else 0):
            first, handed = first if handed else _weakly(batch), handed + 1
            yield batch
            del batch
            if script.work != work:
                break
        is_skipping = script.work == work and handed > 0 and most_ahead <= place
        if is_skipping:
            batches.close()
            for batch in islice(batches := self._again(state, handed), place - handed):
                yield batch
                del batch
                if script.work != work:
                    logger.warning("The resume is not exact: the script skips fewer batches than the %d saved.", place)
                    break
            else:
                batches.close()
                if goes_on and place > handed and first() is not None:
                    _mention_wrong_start(place, "keeps the batches that it skips, as itertools.cycle does")
                self.load_state_dict(state)
                rewind()
                self.go_on_after(place)
                batches = self._iterate()
        elif place and goes_on and loaded.dropped_passes:
            _mention_wrong_start(place, "went through the loader without training")
        elif goes_on and script.is_unaware and script.work != work:
            logger.warning("The loader goes on after batch %d, where the checkpoint was saved.", place)
        for batch in batches:
            handed += 1
            yield batch
        if script.updates != updates or (handed < most_ahead and not is_skipping):
            return
        if goes_on and not is_skipping:  # an evaluation, which is to see all of the data
            with contextlib.closing(self._again(state, 0)) as batches:
                yield from islice(batches, place)
        elif goes_on and not may_drop_all:
            _mention_wrong_start(place, "went through the loader without training")
        if place or script.work == work:
            loaded.dropped_passes += script.work == work
            self._put_back(loaded)

    def _again(self, state: dict[str, Any], start: int) -> Batches:
        """The saved pass, from an earlier batch on."""
        place = state["place"] | {"taken": start, "last": {}, "digest": None, "is_open": True, "exhausted": False}
        self.load_state_dict(state | {"place": place | {"workers": place["workers"][:1]}, "own": None})
        return self._iterate()


def _weakly(batch: Any) -> Callable[[], object]:
    """Gives None once the script has let go of the batch."""
    tensor = next((each for each in nearest_to(batch) if isinstance(each, Tensor)), None)
    return (lambda: None) if tensor is None else weakref.ref(tensor)


def _mention_wrong_start(place: int, habit: str) -> None:
    logger.warning(
        "After load_state, the loader's pass began with batch %d, to resume there. But the script %s, and so has seen "
        "that batch in the place of the first. Do that before load_state, or skip with skip_first_batches.",
        place + 1,
        habit,
    )
