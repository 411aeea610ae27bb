"""torch.compile's graphs, on whichever back end."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from torchqual._compat.dynamo import watch_dynamo_graphs, watch_fallbacks
from torchqual.declare.runtime import Observer, Runtime
from torchqual.findings import Caveat, CaveatKind, Remark


class DynamoRuntime(Runtime):
    name = "dynamo"

    @contextmanager
    def watching(self, observer: Observer) -> Iterator[None]:
        from torchqual.recipes.regions.graphs import Graphs, NoGraph  # which imports dynamo, in a second or more

        report = Graphs.report_fallback

        def region_fell_back(graphs: Graphs, region: str, reason: NoGraph) -> None:
            observer.fell_back(f"{region} runs eagerly: {reason}")
            report(graphs, region, reason)

        with (
            patch.object(Graphs, "report_fallback", region_fell_back),
            watch_dynamo_graphs(functools.partial(observer.counted, self.name), observer.compiled),
            watch_fallbacks(observer.fell_back),
        ):
            yield

    def remarks(self, ran: set[str]) -> Iterator[Remark]:
        if ran == {self.name}:
            text = "the graphs ran on a back end other than Inductor; `eager` and `aot_eager` generate no code at all"
            yield Caveat(CaveatKind.OTHER_BACKEND, text)
