import itertools
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import safeckpt
from tests.support.depth import THOROUGH
from tests.support.runs import Noisy, StatefulStream, seed_all

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|set_vital).*")


class OwnNoise(Noisy):
    def __init__(self):
        super().__init__(10)
        self.transforms = [{"rng": np.random.default_rng()}]

    def __getitem__(self, index):
        return super().__getitem__(index) + self.transforms[0]["rng"].random()


class Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = get_worker_info()
        for index in range(info.id, 11, info.num_workers) if info else range(11):
            yield Noisy()[index + 100 * self.epoch]


class LazyBatches:
    """Draws as it goes, from a global generator and from its own."""

    def __init__(self):
        self.rng = random.Random()

    def __iter__(self):
        for _ in range(4):
            yield [random.randrange(10), self.rng.randrange(10)]


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def stateful(*arguments, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*arguments, **options)


DATA = Noisy(10)
LOADERS = {
    "shuffled": lambda **w: DataLoader(DATA, 3, shuffle=True, **w),
    "generator": lambda **w: DataLoader(DATA, 3, shuffle=True, generator=torch.Generator().manual_seed(3), **w),
    "distributed": lambda **w: DataLoader(DATA, 2, sampler=DistributedSampler(DATA, 2, 1), drop_last=True, **w),
    "weighted": lambda **w: DataLoader(DATA, 3, sampler=WeightedRandomSampler(range(10), 8), **w),
    "lazy sampler": lambda **w: DataLoader(DATA, batch_sampler=LazyBatches(), **w),
    "unbatched": lambda **w: DataLoader(Noisy(3), None, shuffle=True, **w),
    "own noise": lambda **w: DataLoader(OwnNoise(), 3, shuffle=True, **w),
    "iterable": lambda **w: DataLoader(Stream(), 3, **w),
    "subclass": lambda **w: Doubling(DATA, 3, shuffle=True, **w),
    "torchdata": lambda **w: stateful(DATA, 3, shuffle=True, **w),
    "torchdata, distributed": lambda **w: stateful(DATA, 2, sampler=DistributedSampler(DATA, 2, 1), **w),
    "torchdata, iterable": lambda **w: stateful(Stream(), 3, **w),
    "torchdata, stateful iterable": lambda **w: stateful(StatefulStream(), 2, **w),
}


def run_to_end(loader, epochs=3, states=None):
    """Each batch, and None at the end of each epoch."""
    seen = []
    for _ in range(loader.epoch, epochs):
        for batch in itertools.chain(loader, [None]):
            seen.append(None if batch is None else batch.tolist())
            torch.rand(1)  # training draws too
            if states is not None:
                states.append(loader.state_dict())
    return seen


def check_resumes(make, round_trip, stride=1, remake=None):
    states = []
    unbroken = run_to_end(safeckpt.ResumableLoader(make()), states=states)
    boundary = unbroken.index(None)
    for number in {*range(0, len(states), stride), boundary - 1, boundary, boundary + 1}:
        seed_all(number)
        loader = safeckpt.ResumableLoader((remake or make)())
        loader.load_state_dict(round_trip(states[number]))
        saved_again = loader.state_dict()
        loader.load_state_dict(round_trip(saved_again))
        assert run_to_end(loader) == unbroken[number + 1 :], number
    numbers = [row[1] for batch in unbroken if batch for row in np.reshape(batch, (-1, 4))]
    assert len(set(numbers)) == len(numbers)  # the noise never repeats


def own_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "safeckpt"]


WITH_WORKERS = LOADERS if THOROUGH else ["shuffled", "iterable", "own noise", "torchdata, stateful iterable"]


@pytest.mark.parametrize("name, workers", [*((name, 0) for name in LOADERS), *((name, 2) for name in WITH_WORKERS)])
def test_the_same_batches_follow_a_resume(name, workers, round_trip, caplog):
    check_resumes(lambda: LOADERS[name](num_workers=workers), round_trip, stride=7 if workers else 1)
    assert not own_warnings(caplog)


@pytest.mark.parametrize("kind", ["generator", "own noise", "torchdata"])
def test_with_persistent_workers(kind, round_trip, caplog):
    check_resumes(lambda: LOADERS[kind](num_workers=2, persistent_workers=True), round_trip, stride=3)
    assert not own_warnings(caplog)


@pytest.mark.parametrize("workers", [{"num_workers": 3}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_workers_do_not_change_the_batches(workers):
    def batches(**options):
        seed_all(0)
        return run_to_end(safeckpt.ResumableLoader(LOADERS["shuffled"](**options)), epochs=1)

    assert batches(**workers) == batches()


@pytest.mark.parametrize("kind", ["generator", "distributed"])
def test_a_seeded_order_is_the_plain_loaders(kind):
    plain, wrapped = LOADERS[kind](), safeckpt.ResumableLoader(LOADERS[kind]())
    for epoch in range(3):
        getattr(plain.sampler, "set_epoch", int)(epoch)
        assert [batch[:, 0].tolist() for batch in wrapped] == [batch[:, 0].tolist() for batch in plain]


def test_epochs_and_loaders_are_shuffled_apart():
    loaders = [safeckpt.ResumableLoader(DataLoader(range(30), 30, shuffle=True)) for _ in range(2)]
    orders = [tuple(batch.tolist()) for loader in loaders * 2 for batch in loader]
    assert len(set(orders)) == 4
    assert all(sorted(order) == list(range(30)) for order in orders)


def test_a_resume_loads_only_the_last_batch_again():
    class Counting(Noisy):
        def __getitem__(self, index):
            loaded.append(index)
            return index

    loaded = []
    loader = safeckpt.ResumableLoader(DataLoader(Counting(1000), 1))
    list(itertools.islice(loader, 900))
    loaded.clear()
    loader.load_state_dict(loader.state_dict())
    assert (loader.position, next(iter(loader)).item(), loaded) == (900, 900, [899, 900])


def test_workers_see_the_users_dataset_and_run_the_users_init():
    def init(worker):
        get_worker_info().dataset.offset = 10

    class Offset(Noisy):
        def __getitem__(self, index):
            return index + self.offset

    plain = DataLoader(Offset(2), 2, num_workers=1, worker_init_fn=init)
    loader = safeckpt.ResumableLoader(plain)
    assert [batch.tolist() for batch in loader] == [[10, 11]]
    assert (len(loader), loader.dataset, plain.worker_init_fn) == (1, plain.dataset, init)


class Unseeded(Noisy):
    def __getitem__(self, index):
        return torch.tensor(list(os.urandom(8)))


class InPlace:
    def __init__(self):
        self.order = list(range(10))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


INEXACT = {
    "unseeded": (lambda: DataLoader(Unseeded(6), 2), "is not what it was"),
    "sampler with a memory": (lambda: DataLoader(DATA, 4, sampler=InPlace()), "is not what it was"),
    "persistent": (lambda: DataLoader(Stream(), 3, num_workers=1, persistent_workers=True), "persistent_workers"),
    "unordered": (lambda: DataLoader(DATA, 3, num_workers=2, in_order=False), "in_order"),
}


@pytest.mark.parametrize("back", [1, 2], ids=["between epochs", "within one"])
@pytest.mark.parametrize(("make", "cause"), INEXACT.values(), ids=INEXACT)
def test_an_inexact_resume_says_so(make, cause, back, caplog):
    states = []
    run_to_end(safeckpt.ResumableLoader(make()), epochs=2, states=states)
    loader = safeckpt.ResumableLoader(make())
    loader.load_state_dict(states[-back])
    run_to_end(loader)
    assert cause in caplog.text


def test_torchdata_that_snapshots_rarely_says_so(caplog):
    first, second = (
        safeckpt.ResumableLoader(stateful(DATA, 1, num_workers=1, snapshot_every_n_steps=4)) for _ in range(2)
    )
    list(itertools.islice(first, 6))
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 4
    assert "snapshot_every_n_steps" in caplog.text


@pytest.mark.parametrize("make", [DataLoader, stateful])
def test_another_batch_size_goes_on_after_the_same_samples(make, caplog):
    first, second = (safeckpt.ResumableLoader(make(range(12), size)) for size in (2, 3))
    list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert [batch.tolist() for batch in second] == [[6, 7, 8], [9, 10, 11]]
    assert "batch size" in caplog.text


def test_samples_are_counted_by_the_samplers_replicas_and_not_by_ranks(tmp_path):
    def loader(replicas):
        sampler = torch.utils.data.DistributedSampler(range(24), replicas, 0, shuffle=False)
        return safeckpt.ResumableLoader(DataLoader(range(24), 2, sampler=sampler))

    list(itertools.islice(first := loader(1), 4))
    for replicas, expected in ((1, [8, 9]), (2, [8, 10])):
        (second := loader(replicas)).load_state_dict(first.state_dict() | {"shape": [3, 2]})  # as on three stages
        assert next(iter(second)).tolist() == expected
    older = {key: value for key, value in first.state_dict().items() if key != "replicas"}
    safeckpt.save({"data": older}, tmp_path / "older")
    safeckpt.load_into({"data": (second := loader(1))}, tmp_path / "older")
    assert next(iter(second)).tolist() == [8, 9]


def test_each_iter_is_an_epoch(caplog):
    loader = safeckpt.ResumableLoader([1, 2, 3])
    assert [list(zip("ab", loader, strict=False)) for _ in range(2)] == [[("a", 1), ("b", 2)]] * 2
    assert (loader.epoch, loader.position) == (1, 2)
    stale = iter(loader)
    next(stale)
    assert list(loader) == [1, 2, 3]
    assert caplog.text.count("was left") == 1 and "Epoch 0 was left after 2 batches" in caplog.text
    with pytest.raises(RuntimeError, match="only one position"):
        next(stale)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_caught_error_costs_one_batch_as_with_a_plain_loader(workers):
    batches = iter(
        safeckpt.ResumableLoader(DataLoader([1, 0, 2], None, collate_fn=(2).__floordiv__, num_workers=workers))
    )
    assert next(batches) == 2
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [1]


def test_an_iterator_is_refused():
    with pytest.raises(TypeError, match="iterated again"):
        safeckpt.ResumableLoader(iter([1]))
