"""Keeps torch's graph caches from serving code that has changed since.

Their keys name a custom operator or tensor subclass, but do not hold its code, nor that of a patch of torch or an
addition to Inductor. They also leave out most global switches, such as the choice of an attention kernel.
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
    overrides,
    promises_of,
    subclass_libraries,
)
from torchqual._compat.settings import read_settings


@contextmanager
def never_stale(*, began_empty: bool) -> Iterator[set[str]]:
    """Yields the libraries for whose sake a cache is passed over. Kernels stay cached, under their own source.

    A cache that `began_empty` in this run holds nothing stale, and is used as a service would use it. Its keys are
    marked all the same, since its entries may go on to `--qualify-cache`. No key is torch's own, so an entry that
    another program left in the default cache, under whatever patch, is never read.
    """
    passed_over: set[str] = set()

    def extra(graph: GraphModule, traced: bool) -> list[Any]:
        calls = custom_calls(graph)
        custom = {operator for operator, _ in calls}
        unseen, keyed = overrides(custom)
        if not traced:  # tracing runs their code, so the traced graph shows any change in it
            unseen |= subclass_libraries(graph) | set(filter(None, map(library_of, custom)))
        if unseen and not began_empty:
            passed_over.update(unseen)
            bypass_cache(f"its key leaves out the code of {', '.join(sorted(unseen))}")
        return [repr(read_settings()), *keyed, *sorted(unseen), *(promises_of(*call) for call in calls if traced)]

    with around_cache_keys(extra):
        yield passed_over
