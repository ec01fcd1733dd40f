"""From three ranks on, the order in which gradients are added shows in the weights."""

from tests.support.cases import case, run_cases
from tests.support.compare import assert_same
from tests.support.runs import outcome, train, training_state


@case(1, 2, 5, ranks=3)  # before DDP has its final buckets, before it has logged them, and after
def resumes_bit_for_bit_from_step(root, stop):
    train(root / "unbroken", unbroken := training_state(width=64), epochs=4)
    train(root / "broken", training_state(width=64), epochs=4, every=1, stop=stop)
    train(root / "broken", training_state(1, width=64), epochs=4, every=1, stop=stop + 1)
    train(root / "broken", resumed := training_state(2, width=64), epochs=4)
    assert_same(outcome(resumed), outcome(unbroken))


if __name__ == "__main__":
    run_cases()
