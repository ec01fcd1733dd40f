"""For `make test-oldest`, where the other library cannot do what a test compares with."""

import importlib.metadata

import pytest
from packaging.version import Version


def is_older(package, version):
    try:
        return Version(importlib.metadata.version(package)) < Version(version)
    except importlib.metadata.PackageNotFoundError:
        return True


def needs(package, version, reason):
    return pytest.mark.skipif(is_older(package, version), reason=f"{package} before {version} {reason}")
