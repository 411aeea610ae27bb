"""Agreement among the processes of one side. Each must run the model as often as the others, or a collective hangs."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed

T = TypeVar("T")
_groups: list[Any] = []
"""One of our own, which cannot get mixed up with the model's collectives."""


@contextmanager
def joined(rank: int, count: int, device: torch.device, meeting: Path) -> Iterator[None]:
    """The group is not destroyed afterwards, which could wait for a rank that has hung."""
    patience = timedelta(days=1)  # the parent keeps the time, and a rank may compile for long
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    store = distributed.FileStore(str(meeting), count)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=patience)
    _groups.append(distributed.new_group(backend="gloo", timeout=patience))
    try:
        yield
    finally:
        leave()


def leave() -> None:
    """For a rank whose model has raised. The others may be waiting inside theirs, so it agrees on nothing more."""
    _groups.clear()


def has_peers() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def from_each_rank(value: T) -> list[T]:
    if not (_groups and has_peers()):
        return [value]
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value, _groups[0])
    return values


def on_any_rank(condition: object) -> bool:
    return any(from_each_rank(bool(condition)))
