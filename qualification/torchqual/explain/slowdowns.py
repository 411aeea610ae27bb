"""What kept a variant from being faster: graph breaks, recompiles and refused CUDA graphs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torchqual._compat.slowdowns import Event, watch_cuda_graph_refusals, watch_graph_breaks, watch_recompiles
from torchqual.report.measured import Slowdown, Slowdowns

MOST_LISTED, LONGEST = 100, 500


@dataclass
class SlowdownWatch:
    breaks: list[Event] = field(default_factory=list)
    recompiles: list[Event] = field(default_factory=list)
    refusals: list[Event] = field(default_factory=list)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            watch_graph_breaks(self.breaks.append),
            watch_recompiles(self.recompiles.append),
            watch_cuda_graph_refusals(self.refusals.append),
        ):
            yield

    def figures(self) -> Slowdowns:
        # How often a refusal is heard depends on the cache, so each counts once.
        refusals = list(dict.fromkeys(self.refusals))
        return Slowdowns(
            graph_breaks=_listed(self.breaks), recompiles=_listed(self.recompiles), cuda_graphs=_listed(refusals)
        )


def _listed(events: list[Event]) -> list[Slowdown]:
    return [
        Slowdown(
            reason=event.reason[:LONGEST],
            file=event.file,
            line=event.line,
            count=count,
            advice=event.advice and event.advice[:LONGEST],
        )
        for event, count in list(Counter(events).items())[:MOST_LISTED]
    ]
