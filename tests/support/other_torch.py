"""The installed torch, as if it were one that lacks a private name."""

from contextlib import contextmanager

import pytest

from torchqual._compat import probe


@contextmanager
def probed_afresh():
    probe.missing.cache_clear()
    probe.available.cache_clear()
    try:
        yield
    finally:
        probe.missing.cache_clear()
        probe.available.cache_clear()


@contextmanager
def without(owner, name):
    with probed_afresh(), pytest.MonkeyPatch.context() as patch:
        patch.delattr(owner, name)
        yield
