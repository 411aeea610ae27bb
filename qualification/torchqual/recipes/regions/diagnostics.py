"""Counts of what each region's calls did. They are kept outside the compiled code, so no guard reads them."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

PHASES = ("forward", "recompute")
OUTCOMES = ("attempted", "returned", "early_stop", "failed", "fallback")


class Event(NamedTuple):
    """An attempt ends as returned, early_stop or failed. `fallback` comes between, if it runs eagerly with grad."""

    region: str
    phase: str
    grad: bool
    outcome: str


class Diagnostics:
    def __init__(self, regions: tuple[str, ...], on_event: Callable[[Event], None] | None) -> None:
        self._values = {"region": regions, "phase": PHASES, "grad": (True, False), "outcome": OUTCOMES}
        self._on_event = on_event
        self._counts: Counter[Event] = Counter()
        self._lock = threading.Lock()  # on CUDA, recomputation runs in autograd's threads

    def record(self, event: Event) -> None:
        with self._lock:
            self._counts[event] += 1
        if self._on_event:
            self._on_event(event)

    def counts(self) -> dict[Event, int]:
        with self._lock:
            return dict(self._counts)

    def count(self, outcome: str, **where: str | bool) -> int:
        """The total for one outcome, narrowed by any of `region`, `phase` and `grad`."""
        where["outcome"] = outcome
        for name, value in where.items():
            if name not in self._values:
                raise ValueError(f"events have no {name!r}; they have {', '.join(self._values)}")
            if value not in self._values[name]:
                raise ValueError(f"no {name} is {value!r}; choose from {self._values[name]}")
        counts = self.counts().items()
        return sum(n for event, n in counts if all(getattr(event, name) == value for name, value in where.items()))

    def rows(self) -> list[dict[str, str | bool | int]]:
        """The counts, ready for JSON."""
        return [{**event._asdict(), "count": count} for event, count in sorted(self.counts().items())]
