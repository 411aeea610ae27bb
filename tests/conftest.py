import gc
import os

import pytest

# Tests run side by side, and every fresh cache would otherwise probe the compiler for each instruction set again.
QUICK = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name, value in QUICK.items():
        patch.setenv(name, os.environ.get(name, value))
    # The runs that tests start are no workers of this one, and their planted failures are not this job's.
    for name in ("PYTEST_XDIST_WORKER", "GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY"):
        patch.delenv(name, raising=False)


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the groups
def pytest_collection_modifyitems(items):
    """A file's tests share its fixtures, so they stay together unless they name a group of their own."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_collection_finish():
    """The harness collects garbage between models, which is slow with everything imported in reach."""
    import torch._dynamo  # noqa: F401

    gc.collect()
    gc.freeze()


def pytest_runtest_setup():
    """And with all that earlier tests imported or compiled."""
    gc.collect()
    gc.freeze()
