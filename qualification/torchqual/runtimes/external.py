"""Any other runtime, of which only the results can be seen."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from torchqual.declare.runtime import Observer, Runtime
from torchqual.declare.target import Call, locate
from torchqual.declare.variant import Variant
from torchqual.findings import Caveat, CaveatKind, Remark


class ExternalRuntime(Runtime):
    name = "external"
    own_memory = True

    def __init__(self) -> None:
        self.entered: Call | None = None

    @contextmanager
    def watching(self, observer: Observer) -> Iterator[None]:
        # Around nothing, so that eager operators inside the target still show as such.
        self.entered = observer.counted(self.name, lambda: None)
        yield

    def adopt(self, variant: Variant, stand_in: Any, targets: Sequence[str]) -> None:
        self.builds_in_each_process = variant.external
        for target in targets if variant.external and self.entered else ():
            owner, name = locate(stand_in, target)
            vars(owner)[name] = self._counting(getattr(owner, name))

    def _counting(self, method: Call) -> Call:
        @functools.wraps(method, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if self.entered:
                self.entered()
            return method(*args, **kwargs)

        return call

    def state(self) -> Mapping[str, Tensor] | None:
        return None if self.builds_in_each_process else {}

    def remarks(self, ran: set[str]) -> Iterator[Remark]:
        text = "only this runtime's results were seen, and not its kernels, its caches, or the file that it ran"
        yield Caveat(CaveatKind.EXTERNAL_RUNTIME, text)
