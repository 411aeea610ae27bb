"""Counts of what each region's calls did. They are kept outside the compiled code, so no guard reads them."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace

PHASES = ("forward", "recompute")
OUTCOMES = ("attempted", "returned", "early_stop", "failed", "fallback")

Label = str | int | float | bool | None


@dataclass(frozen=True, order=True)
class Event:
    """An attempt ends as returned, early_stop or failed. `fallback` comes between, if it runs eagerly with grad.

    Events that differ only in `error` and `context` are equal and are counted together, so that a long run's
    diagnostics do not grow.
    """

    region: str
    phase: str
    grad: bool
    outcome: str
    error: str | None = field(default=None, compare=False)
    """What a failed call raised, or why a call fell back."""
    context: Mapping[str, Label] = field(default_factory=dict, compare=False)
    """The labels that `Diagnostics.context` had in force."""


class Diagnostics:
    def __init__(self, regions: tuple[str, ...], on_event: Callable[[Event], None] | None) -> None:
        self._regions, self._on_event = regions, on_event
        self._counts: Counter[Event] = Counter()
        # Not a ContextVar, and under a lock: on CUDA, recomputation runs in autograd's threads.
        self._context: dict[str, Label] = {}
        self._lock = threading.Lock()

    @contextmanager
    def context(self, **labels: Label) -> Iterator[None]:
        """Attach `labels`, such as the step and the sample, to every event of the block, from any thread."""
        for name, value in labels.items():
            if not isinstance(value, Label):
                raise TypeError(
                    f"context({name}=...): give a str, int, float, bool or None, not {type(value).__name__}"
                )
        outer = self._context
        self._context = outer | labels
        try:
            yield
        finally:
            self._context = outer

    def record(self, event: Event) -> None:
        event = replace(event, context=dict(self._context))
        with self._lock:
            # Taken out first, so that the key becomes the latest event, with its error and context.
            earlier = self._counts.pop(event, 0)
            self._counts[event] = earlier + 1
        if self._on_event:
            self._on_event(event)

    def reset(self) -> "Diagnostics":
        """Start from zero, and return what was counted until now. No event falls between the two."""
        taken = Diagnostics(self._regions, None)
        with self._lock:
            taken._counts, self._counts = self._counts, Counter()
        return taken

    def counts(self) -> dict[Event, int]:
        """How often each kind of event occurred. The key is the latest one of its kind."""
        with self._lock:
            return dict(self._counts)

    def count(self, outcome: str, **where: str | bool) -> int:
        """The total for one outcome, narrowed by any of `region`, `phase` and `grad`."""
        choices = {"region": self._regions, "phase": PHASES, "grad": (True, False), "outcome": OUTCOMES}
        where["outcome"] = outcome
        for name, value in where.items():
            if name not in choices:
                raise ValueError(f"events have no {name!r} to count by; they have {', '.join(choices)}")
            if value not in choices[name]:
                raise ValueError(f"no {name} is {value!r}; choose from {choices[name]}")
        counts = self.counts().items()
        return sum(n for event, n in counts if all(getattr(event, name) == value for name, value in where.items()))

    def rows(self) -> list[dict[str, Label | dict[str, Label]]]:
        """The counts, ready for JSON."""
        return [{**asdict(event), "count": count} for event, count in sorted(self.counts().items())]
