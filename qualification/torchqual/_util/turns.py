"""Turns at a device that several processes share: any number may run their models, or one may time a kernel."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

PATIENCE_S = 30


@dataclass
class _Share:
    lock: Path
    patience: float = PATIENCE_S
    held: bool = False


# Not per thread: autograd compiles and tunes a backward graph on a thread of its own.
_shares: list[_Share] = []


def device_lock(task_folder: Path, device: torch.device) -> Path:
    return task_folder.with_name(f"{device}.lock")


def kernels_were_timed(lock_file: Path) -> bool:
    return lock_file.with_suffix(".timed").exists()


@contextmanager
def sharing_device(lock_file: Path) -> Iterator[None]:
    _shares.append(_Share(lock_file))
    try:
        yield
    finally:
        _shares.pop()


@contextmanager
def turn(*, alone: bool = True) -> Iterator[None]:
    """Does nothing outside `sharing_device`, or inside another turn."""
    if not _shares or _shares[-1].held:
        yield
        return
    share = _shares[-1]
    if alone:
        share.lock.with_suffix(".timed").touch()
    with ExitStack() as stack:
        deadline = time.monotonic() + share.patience
        try:
            # Whoever is next holds the door, or overlapping shared turns would keep a timer out for good.
            with _locked(share.lock.with_suffix(".door"), fcntl.LOCK_EX, deadline):
                stack.enter_context(_locked(share.lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH, deadline))
            share.patience = PATIENCE_S
        except BlockingIOError:  # a neighbour that hangs must cost only its own variant
            share.patience = 0
        share.held = True
        stack.callback(setattr, share, "held", False)
        yield


@contextmanager
def taking_much_memory() -> Iterator[None]:
    """One process at a time, which then gives the memory back. Nothing in the block may wait for a turn."""
    if not _shares:
        yield
        return
    with ExitStack() as stack:
        with suppress(BlockingIOError):
            lock, deadline = _shares[-1].lock.with_suffix(".large"), time.monotonic() + _shares[-1].patience
            stack.enter_context(_locked(lock, fcntl.LOCK_EX, deadline))
        stack.callback(torch.cuda.empty_cache)
        yield


@contextmanager
def _locked(path: Path, mode: int, deadline: float) -> Iterator[None]:
    with path.open("a") as file:
        while True:
            try:
                fcntl.flock(file, mode | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.002)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a process that was forked meanwhile has the file open too
