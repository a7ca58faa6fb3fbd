import pytest

from finalizer.rewrite.passes.skip import padding, repeated_rows
from tests.rewrite.skip.encoders import Skipping


@pytest.fixture
def at_any_size(monkeypatch):
    """So that requests of a few rows take the quick sides."""
    for module in (padding, repeated_rows):
        monkeypatch.setattr(module, "_LEAST_SECONDS", 0)
    with Skipping.open_sessions:
        yield
