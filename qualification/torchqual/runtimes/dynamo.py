"""torch.compile's graphs, on whichever back end."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from torchqual._compat.dynamo import watch_dynamo_graphs, watch_fallbacks
from torchqual.declare.runtime import Observer, Runtime
from torchqual.findings import Caveat, CaveatKind, Remark


class DynamoRuntime(Runtime):
    name = "dynamo"

    @contextmanager
    def watching(self, observer: Observer) -> Iterator[None]:
        with (
            watch_dynamo_graphs(functools.partial(observer.counted, self.name), observer.compiled),
            watch_fallbacks(observer.fell_back),
        ):
            yield

    def remarks(self, ran: set[str]) -> Iterator[Remark]:
        if ran == {self.name}:
            text = "the graphs ran on a back end other than Inductor; `eager` and `aot_eager` generate no code at all"
            yield Caveat(CaveatKind.OTHER_BACKEND, text)
