"""The order in which builds start, and whose references children record meanwhile.

That is only a head start. Whatever goes wrong in such a child, the pytest process records again, and reports.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from torchqual._util.errors import DeclarationError
from torchqual.declare.declaration import check_declaration
from torchqual.execute.pool import Pool
from torchqual.execute.task import Task

MOST_PRIORITY_DROP = 2
"""A lower priority costs a build cores, and torch drops the candidates for which it has waited five minutes."""
Build = tuple[Task, Future[None]]


def longest_first(tasks: list[Task]) -> list[Task]:
    ordered = sorted(tasks, key=lambda task: -task.expected_length)
    for task in ordered:
        task.priority_drop = min(MOST_PRIORITY_DROP, ordered[0].expected_length - task.expected_length)
    return ordered


def recorded_by_children(ordered: list[Task], jobs: int) -> list[Task]:
    """A task of each such class. Children take them from the back, while the caller starts at the front."""
    classes = _one_of_each_class(ordered)
    if len(classes) > 2 and len(ordered) <= jobs:
        return classes[1:]
    return classes[:1:-1][: max(0, jobs // 2 - 1)]


@dataclass
class Starts:
    """Starts each build once, for whichever thread first sees that its references are there."""

    pool: Pool
    start: Callable[[Task], Future[None]]
    _offered: dict[int, Task] = field(default_factory=dict)
    _started: dict[int, Future[None]] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def offer(self, task: Task, started: Future[None] | None = None) -> None:
        """It starts at once while that leaves room for the next model's eager side, whose size is unknown."""
        with self._lock:
            if id(task) in self._offered:
                return
            self._offered[id(task)] = task
            needed = sum(each.need for each in self._offered.values())
            if started or (self.pool.jobs > 1 and needed <= 0.8 * self.pool.room):
                self._started[id(task)] = started or self.start(task)

    def start_the_rest(self) -> list[Build]:
        with self._lock:
            return [(task, self._started.get(key) or self.start(task)) for key, task in self._offered.items()]


def _one_of_each_class(tasks: list[Task]) -> list[Task]:
    first: dict[Path, Task] = {}
    for task in tasks:
        with suppress(DeclarationError):
            check_declaration(task.declared, task.variant)
            if not (task.declared.replay or task.records_in_a_child):
                first.setdefault(task.folders.shared, task)
    return list(first.values())
