"""The order in which builds start, and whose references children record meanwhile.

That is only a head start. Whatever goes wrong in such a child, the pytest process records again, and reports.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from torchqual._util.errors import DeclarationError
from torchqual.declare.declaration import check_declaration
from torchqual.execute.lineup import Lineup, Seat
from torchqual.execute.task import Task

MOST_SLACK = 2
"""Slack costs a build cores, and torch drops the candidates for which it has waited five minutes."""


def in_starting_order(tasks: list[Task], lineup: Lineup, record: Callable[[Task, Seat], None]) -> Iterator[Task]:
    """Longest first, or where each gets a seat at once, as their references arrive."""
    waiting = sorted(tasks, key=lambda task: -task.expected_length)
    for task in waiting:
        task.slack = min(MOST_SLACK, waiting[0].expected_length - task.expected_length)
    classes, children = _one_of_each_class(waiting), max(0, lineup.jobs // 2 - 1)
    if len(tasks) > lineup.jobs or not 2 < len(classes) <= children + 1:
        # Children record from the back, while the caller starts at the front.
        for task in classes[:1:-1][:children]:
            lineup.submit(functools.partial(record, task), 0)
        yield from waiting
        return
    # The caller keeps the class whose tests come first.
    others = [task for task in classes if task.shared != tasks[0].shared]
    recording = {task.shared: lineup.submit(functools.partial(record, task), 0) for task in others}

    def ready(task: Task) -> bool:
        with suppress(DeclarationError):
            return task.shared not in recording or recording[task.shared].done() or task.reference.exists()
        return True

    while waiting:
        lineup.drain(until=lambda: any(map(ready, waiting)))
        yield waiting.pop(next(index for index, task in enumerate(waiting) if ready(task)))


def _one_of_each_class(tasks: list[Task]) -> list[Task]:
    first: dict[Path, Task] = {}
    for task in tasks:
        with suppress(DeclarationError):
            check_declaration(task.kind, task.variant)
            if not task.kind.replay:
                first.setdefault(task.shared, task)
    return list(first.values())
