"""How a package is compiled: safely on a CPU, and more quickly than on stock torch."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from torchqual._compat.aoti import (
    assuming_no_alignment,
    compiler_probed_meanwhile,
    rewriting_package_source,
    without_autocast,
)
from torchqual._compat.autotune import around_package_tuning, around_shrinking
from torchqual._compat.inductor import cache_folder
from torchqual._compat.kernels.mapping import mapping_kernels
from torchqual.recipes.cpu_kernels import raising_safely
from torchqual.recipes.packages.contract import is_tiny
from torchqual.recipes.tuning import descents
from torchqual.recipes.tuning.autotune import reuse_autotuning

LAST_ERROR = "static thread_local std::string g_aoti_last_error;"
PLAIN_LAST_ERROR = """#include <cstdio>
static thread_local struct {
  char text[8192];
  void clear() { text[0] = 0; }
  void operator=(const char* message) { std::snprintf(text, sizeof text, "%s", message); }
  const char* c_str() const { return text; }
} g_aoti_last_error;"""

_folder: ContextVar[Path | None] = ContextVar("package_folder", default=None)


def package_folder() -> Path:
    """Where built packages are kept."""
    folder = _folder.get() or cache_folder() / "torchqual"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def packages_kept_in(folder: Path | None) -> Iterator[None]:
    """For every recipe that is applied in the block. None stands for Inductor's cache."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def _fit_for_a_service(source: str) -> str:
    # A thread-local with a destructor keeps the library, weights and all, loaded until each thread that called it ends.
    return raising_safely(source).replace(LAST_ERROR, PLAIN_LAST_ERROR)


@contextmanager
def building_packages(options: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack, torch.no_grad(), without_autocast(), rewriting_package_source(_fit_for_a_service):
        stack.enter_context(mapping_kernels())
        stack.enter_context(assuming_no_alignment(lambda example: is_tiny(example.shape, example.itemsize)))
        if reuse_autotuning().active:
            stack.enter_context(around_package_tuning(descents.side_by_side))
            stack.enter_context(around_shrinking(descents.shrink_with_workers))
            if not any(name.startswith("cpp.") for name in options):  # which may name another compiler
                stack.enter_context(compiler_probed_meanwhile())
        yield
