"""Turns at a device that several processes share, so that none times a kernel while another runs its model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout

PATIENCE_S = 30


@dataclass
class _Share:
    lock: FileLock
    patience: float = PATIENCE_S


# Not per thread: autograd compiles and tunes a backward graph on a thread of its own.
_shares: list[_Share] = []


def device_lock(task_folder: Path, device: torch.device) -> Path:
    return task_folder.with_name(f"{device}.lock")


@contextmanager
def sharing_device(lock_file: Path) -> Iterator[None]:
    _shares.append(_Share(FileLock(lock_file)))
    try:
        yield
    finally:
        _shares.pop()


@contextmanager
def turn() -> Iterator[None]:
    """Does nothing outside `sharing_device`."""
    with ExitStack() as stack:
        for share in _shares[-1:]:
            try:
                stack.enter_context(share.lock.acquire(timeout=share.patience, poll_interval=0.002))
                share.patience = PATIENCE_S
            except Timeout:  # a neighbour that hangs must cost only its own variant
                share.patience = 0
        yield
