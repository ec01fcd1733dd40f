"""Pipelines and experts on real ranks. Launches on two, four and three ranks share a folder, in that order."""

import torch

import safeckpt
from tests.support.cases import case, count, folder, rank, run_cases
from tests.support.compare import assert_same
from tests.support.pipelines import Job, without_replicas
from tests.support.sharded import resume_run, save_run

ON_TWO = ["pp2", "pp4+interleaved", "fsdp2"]
ON_FOUR = ["pp2+ep0+fsdp2"]
MORE_ON_TWO = ["pp2+gpipe", "pp4+v", "pp4+interleaved+one", "ep", "ep0+fsdp2"]
MORE_ON_FOUR = ["ep0+fsdp2", "ep1+fsdp2", "pp2+fsdp2", "pp2+tp", "pp2+ddp", "pp2+ep", "pp4+interleaved+fsdp2", "pp4"]


def run_of(layout, ranks=count):
    return folder / f"{layout}-on-{ranks}"


def resumes_bit_for_bit(root, layout):
    """Against a run that safeckpt has never seen."""
    expected = Job(layout, noisy=True).train(1, 2, 3).whole()
    save_run(root, Job(layout, noisy=True).train(1, 2).state, 2)
    resumed = Job(layout, seed=5, noisy=True)
    assert resume_run(root, resumed.state) == 2
    assert_same(resumed.train(3).whole(), expected)


def leave_a_run(layout):
    job = Job(layout).train(1, 2)
    save_run(run_of(layout), job.state, 2)
    safeckpt.save(job.state, f"{run_of(layout)}.safetensors")
    safeckpt.save(job.state["model"], f"{run_of(layout)}.weights/")
    whole = without_replicas(job.whole())
    if rank == 0:
        torch.save(whole, f"{run_of(layout)}.expected")


@case(*ON_TWO, thorough=MORE_ON_TWO)
def the_same_layout_on_two(root, layout):
    resumes_bit_for_bit(root, layout)
    leave_a_run(layout)


@case(*ON_FOUR, thorough=MORE_ON_FOUR, ranks=4)
def the_same_layout_on_four(root, layout):
    resumes_bit_for_bit(root, layout)
    leave_a_run(layout)


def goes_on_from(saved, ranks, layout):
    job = Job(layout, seed=5)
    assert resume_run(run_of(saved, ranks), job.state) == 2
    assert_same(without_replicas(job.whole()), torch.load(f"{run_of(saved, ranks)}.expected"))
    torch.testing.assert_close(
        without_replicas(job.train(3).whole()), without_replicas(Job("plain").train(1, 2, 3).whole()), atol=2e-5, rtol=0
    )


@case(
    ("pp2", "fsdp2"),
    ("fsdp2", "pp4+v"),
    thorough=[("pp4+interleaved", "pp2"), ("ep", "pp4+interleaved"), ("pp4+v", "ep")],
)
def another_layout_on_two(saved, layout):
    goes_on_from(saved, 2, layout)


@case(
    ("pp2+ep0+fsdp2", 4, "ep0+fsdp2"),
    thorough=[("pp2", 2, "pp2+ep0+fsdp2"), ("ep0+fsdp2", 4, "pp2+tp"), ("pp2+ddp", 4, "ep1+fsdp2")],
    ranks=4,
)
def another_layout_on_four(saved, ranks, layout):
    goes_on_from(saved, ranks, layout)


@case(("pp2", 2, "pp3"), ("pp2+ep0+fsdp2", 4, "pp6+interleaved+one"), ranks=3)
def another_layout_on_three(saved, ranks, layout):
    goes_on_from(saved, ranks, layout)


@case(thorough=["pp2+ddp"], ranks=6)
def three_replicas_add_their_gradients_as_before(root, layout):
    resumes_bit_for_bit(root, layout)


if __name__ == "__main__":
    run_cases()
