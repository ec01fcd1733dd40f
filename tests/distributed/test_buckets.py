import pytest

from tests.ranks import three_ranks
from tests.support.cases import Launch, each_case_of


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch(three_ranks, tmp_path_factory.mktemp("ranks"), ranks=3)


@each_case_of(three_ranks, ranks=3)
def test_on_three_ranks(launch, name):
    launch.check(name)
