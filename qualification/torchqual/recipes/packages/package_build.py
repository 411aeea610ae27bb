"""How a package is compiled: safely on a CPU, and more quickly than on stock torch."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from torchqual._compat.aoti import compiler_probed_meanwhile, rewriting_package_source, without_autocast
from torchqual._compat.autotune import around_package_tuning, around_shrinking
from torchqual.recipes.cpu_kernels import raising_safely
from torchqual.recipes.tuning import descents
from torchqual.recipes.tuning.autotune import reuse_autotuning


@contextmanager
def building_packages(options: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack, torch.no_grad(), without_autocast(), rewriting_package_source(raising_safely):
        if reuse_autotuning().active:
            stack.enter_context(around_package_tuning(descents.side_by_side))
            stack.enter_context(around_shrinking(descents.shrink_with_workers))
            if not any(name.startswith("cpp.") for name in options):  # which may name another compiler
                stack.enter_context(compiler_probed_meanwhile())
        yield
