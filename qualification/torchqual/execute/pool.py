"""Work side by side, as far as cores and device memory go, and one at a time where it must have quiet."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Self


@dataclass(eq=False)
class Work:
    """One piece of work in the pool."""

    pool: "Pool"
    need: int
    jobs: int = 1
    """How many of the pool's it counts for."""
    priority: int = 0
    ahead: bool = False
    """Whether it began before it was known to fit, and may be called off."""
    shared: bool = False
    """Whether anything else has run beside it."""
    waiting: bool = False
    describe: Callable[[], str] | None = None
    cancel: threading.Event = field(default_factory=threading.Event)

    def say(self, line: str) -> None:
        with self.pool.changed:
            self.pool.said.append(line)

    def quiet(self) -> bool:
        """Ask to run alone. True once all the others are asking too, and this one has run longest."""
        with self.pool.changed:
            self.waiting, running = True, self.pool.running
            return running[0] is self and all(work.waiting for work in running)


@dataclass
class Pool:
    jobs: int
    room: int
    """Bytes that the running work may need in all. One piece is always let in."""
    progress: Callable[[list[str], list[str]], None]
    """Takes lines for what has just ended, and for what is running."""
    most: int = 0
    running: list[Work] = field(default_factory=list)
    said: list[str] = field(default_factory=list)
    changed: threading.Condition = field(default_factory=threading.Condition)
    _pending: frozenset[Future[None]] = frozenset()
    _queued: list[Work] = field(default_factory=list)
    _all: list[Work] = field(default_factory=list)

    def __enter__(self) -> Self:
        self._pool = ThreadPoolExecutor(self.jobs)
        return self

    def __exit__(self, *_: object) -> None:
        with self.changed:  # running work may submit more
            for work in self._all:
                work.cancel.set()
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._pool.shutdown()

    @property
    def busy(self) -> bool:
        return not all(future.done() for future in self._pending)

    @property
    def all_started(self) -> bool:
        with self.changed:
            return sum(not future.done() for future in self._pending) <= len(self.running)

    @property
    def has_spare(self) -> bool:
        """Whether all the work has begun, and leaves the caller a core and half the device's memory."""
        with self.changed:
            needed = sum(work.need for work in self.running)
            return self.all_started and len(self.running) < self.jobs and 2 * needed <= self.room

    def submit(
        self, function: Callable[[Work], object], need: int, *, jobs: int = 1, priority: int = 0, ahead: bool = False
    ) -> Future[None]:
        with self.changed:
            self._all.append(work := Work(self, need, jobs, priority, ahead=ahead, shared=ahead))
            self._pending |= {future := self._pool.submit(self._run, function, work)}
        return future

    def confirm(self, need: int) -> None:
        """The work that began ahead goes on like any other."""
        with self.changed:
            for work in self._all:
                if work.ahead:
                    work.ahead, work.need = False, need

    def call_off(self) -> None:
        """Ends the work that began ahead."""
        for work in self._all:
            if work.ahead:
                work.cancel.set()

    @property
    def all_ahead(self) -> bool:
        return all(work.ahead for work in self._all)

    @property
    def called_off(self) -> bool:
        return any(work.ahead and work.cancel.is_set() for work in self._all)

    def show(self, own: str | None = None) -> None:
        """`own` is what the caller is about to do beside the running work."""
        with self.changed:
            ended, self.said = self.said, []
            lines = [work.describe() for work in self.running if work.describe]
            for work in self.running if own else ():
                work.shared = True
        self.progress(ended, lines + ([own] if own else []))

    def drain(self, until: Callable[[], bool] = lambda: False) -> None:
        while self._pending and not until():
            ended, _ = wait(self._pending, timeout=0.25, return_when="FIRST_COMPLETED")
            with self.changed:
                self._pending -= ended
            for future in ended:
                future.result()
            self.show()

    def _run(self, function: Callable[[Work], object], work: Work) -> None:
        def fits() -> bool:
            if any(each.priority > work.priority for each in self._queued):
                return False
            together = [*self.running, work]
            crowded = sum(each.need for each in together) > self.room or sum(each.jobs for each in together) > self.jobs
            timing = all(each.waiting for each in self.running)
            return not self.running or not (crowded or timing)

        with self.changed:
            self._queued.append(work)
            self.changed.wait_for(fits)
            self._queued.remove(work)
            self.changed.notify_all()
            self.running.append(work)
            self.most = max(self.most, len(self.running))
            for each in self.running:
                each.shared |= len(self.running) > 1
        try:
            if not work.cancel.is_set():
                function(work)
        finally:
            with self.changed:
                self.running.remove(work)
                self.changed.notify_all()
