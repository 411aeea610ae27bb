"""The order in which builds start, and whose references children record meanwhile.

That is only a head start. Whatever goes wrong in such a child, the pytest process records again, and reports.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from torchqual._util.errors import DeclarationError
from torchqual.declare.declaration import check_declaration
from torchqual.execute.pool import Pool, Work
from torchqual.execute.task import Task

MOST_PRIORITY_DROP = 2
"""A lower priority costs a build cores, and torch drops the candidates for which it has waited five minutes."""


def in_starting_order(tasks: list[Task], pool: Pool, record: Callable[[Task, Work], None]) -> Iterator[Task]:
    """Longest first, or where all can run at once, as their references arrive."""
    waiting = sorted(tasks, key=lambda task: -task.expected_length)
    for task in waiting:
        task.priority_drop = min(MOST_PRIORITY_DROP, waiting[0].expected_length - task.expected_length)
    classes, children = _one_of_each_class(waiting), max(0, pool.jobs // 2 - 1)
    if len(tasks) > pool.jobs or not 2 < len(classes) <= children + 1:
        # Children record from the back, while the caller starts at the front.
        for task in classes[:1:-1][:children]:
            pool.submit(functools.partial(record, task), 0)
        yield from waiting
        return
    # The caller keeps the class whose tests come first.
    others = [task for task in classes if task.folders.shared != tasks[0].folders.shared]
    recording = {task.folders.shared: pool.submit(functools.partial(record, task), 0) for task in others}

    def ready(task: Task) -> bool:
        with suppress(DeclarationError):
            return (
                task.folders.shared not in recording or recording[task.folders.shared].done() or task.reference.exists()
            )
        return True

    while waiting:
        pool.drain(until=lambda: any(map(ready, waiting)))
        yield waiting.pop(next(index for index, task in enumerate(waiting) if ready(task)))


def _one_of_each_class(tasks: list[Task]) -> list[Task]:
    first: dict[Path, Task] = {}
    for task in tasks:
        with suppress(DeclarationError):
            check_declaration(task.declared, task.variant)
            if not (task.declared.replay or task.records_in_a_child):
                first.setdefault(task.folders.shared, task)
    return list(first.values())
