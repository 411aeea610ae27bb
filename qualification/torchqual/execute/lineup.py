"""Work side by side, as far as cores and device memory go, and one at a time where it must have quiet."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Self


@dataclass(eq=False)
class Seat:
    """One running piece of work."""

    lineup: "Lineup"
    need: int
    shared: bool = False
    """Whether anything else has run beside it."""
    waiting: bool = False
    describe: Callable[[], str] | None = None

    @property
    def cancel(self) -> threading.Event:
        return self.lineup.cancel

    def say(self, line: str) -> None:
        with self.lineup.changed:
            self.lineup.said.append(line)

    def quiet(self) -> bool:
        """Ask to run alone. True once all the others are asking too, and this one is the longest seated."""
        with self.lineup.changed:
            self.waiting, seats = True, self.lineup.seats
            return seats[0] is self and all(seat.waiting for seat in seats)


@dataclass
class Lineup:
    jobs: int
    room: int
    """Bytes that the seated work may need in all. One piece is always let in."""
    progress: Callable[[list[str], list[str]], None]
    """Takes lines for what has just ended, and for what is running."""
    most: int = 0
    seats: list[Seat] = field(default_factory=list)
    said: list[str] = field(default_factory=list)
    changed: threading.Condition = field(default_factory=threading.Condition)
    cancel: threading.Event = field(default_factory=threading.Event)
    _pending: set[Future[None]] = field(default_factory=set)

    def __enter__(self) -> Self:
        self._pool = ThreadPoolExecutor(self.jobs)
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel.set()
        self._pool.shutdown(cancel_futures=True)

    @property
    def busy(self) -> bool:
        return not all(future.done() for future in self._pending)

    @property
    def all_seated(self) -> bool:
        with self.changed:
            return sum(not future.done() for future in self._pending) <= len(self.seats)

    @property
    def has_spare(self) -> bool:
        """Whether all the work has begun, and leaves the caller a core and half the device's memory."""
        with self.changed:
            needed = sum(seat.need for seat in self.seats)
            return self.all_seated and len(self.seats) < self.jobs and 2 * needed <= self.room

    def submit(self, work: Callable[[Seat], object], need: int) -> Future[None]:
        self._pending.add(future := self._pool.submit(self._seated, work, Seat(self, need)))
        return future

    def show(self, own: str | None = None) -> None:
        """`own` is what the caller is about to do beside the seated work."""
        with self.changed:
            ended, self.said = self.said, []
            running = [seat.describe() for seat in self.seats if seat.describe]
            for seat in self.seats if own else ():
                seat.shared = True
        self.progress(ended, running + ([own] if own else []))

    def drain(self, until: Callable[[], bool] = lambda: False) -> None:
        while self._pending and not until():
            ended, self._pending = wait(self._pending, timeout=0.25, return_when="FIRST_COMPLETED")
            for future in ended:
                future.result()
            self.show()

    def _seated(self, work: Callable[[Seat], object], seat: Seat) -> None:
        def fits() -> bool:
            crowded = sum(each.need for each in self.seats) + seat.need > self.room
            timing = all(each.waiting for each in self.seats)
            return not self.seats or not (crowded or timing)

        with self.changed:
            self.changed.wait_for(fits)
            self.seats.append(seat)
            self.most = max(self.most, len(self.seats))
            for each in self.seats:
                each.shared |= len(self.seats) > 1
        try:
            if not self.cancel.is_set():
                work(seat)
        finally:
            with self.changed:
                self.seats.remove(seat)
                self.changed.notify_all()
