"""Libraries and training scripts that we did not write. `make test-scripts` puts them on the import path."""

import importlib.util

import pytest

from tests.integrations.conftest import fresh_accelerate  # noqa: F401


@pytest.fixture(autouse=True, scope="session")
def needs_their_packages():
    if not importlib.util.find_spec("trl"):
        pytest.skip("needs `make test-scripts`")


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    from tests.support.texts import save_tiny

    return save_tiny(tmp_path_factory.mktemp("gpt2"), "GPT2LMHeadModel")
