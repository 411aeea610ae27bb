"""Hooks that a conftest.py may implement."""

from typing import Any

import pytest


@pytest.hookspec
def pytest_qualify_options(config: pytest.Config, device: str) -> dict[str, Any] | None:
    """Return plain data to add to every declaration's `self.options`."""
