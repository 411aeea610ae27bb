"""Keeps torch's graph caches from serving code that has changed since.

Their keys name a custom operator or tensor subclass, but do not hold its code, nor that of anything added to Inductor.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx import GraphModule

from torchqual._compat.caches import (
    around_cache_keys,
    bypass_cache,
    custom_calls,
    library_of,
    overriding_libraries,
    promises_of,
    subclass_libraries,
)


@contextmanager
def never_stale(*, began_empty: bool) -> Iterator[set[str]]:
    """Yields the libraries for whose sake a cache is passed over. Kernels stay cached, under their own source.

    A cache that `began_empty` in this run holds nothing stale, and is used as a service would use it. Its keys are
    marked all the same, since its entries may go on to `--qualify-cache`.
    """
    passed_over: set[str] = set()

    def extra(graph: GraphModule, traced: bool) -> list[Any]:
        calls = custom_calls(graph)
        custom = {operator for operator, _ in calls}
        unseen = overriding_libraries(custom)
        if not traced:  # tracing runs their code, so the traced graph shows any change in it
            unseen |= subclass_libraries(graph) | set(filter(None, map(library_of, custom)))
        if unseen and not began_empty:
            passed_over.update(unseen)
            bypass_cache(f"its key leaves out the code of {', '.join(sorted(unseen))}")
        return [*sorted(unseen), *(promises_of(*call) for call in calls if traced)]

    with around_cache_keys(extra):
        yield passed_over
