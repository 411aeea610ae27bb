"""Seeds, devices and their memory."""

import gc
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from unittest.mock import patch

import numpy as np
import torch

from torchqual._util.errors import with_causes

SEED = 0


def seed_everything(seed: int = SEED) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch.accelerator.current_accelerator():
        torch.manual_seed(seed)
    else:  # torch would format a stack trace for each kind of device that it was built without
        torch.default_generator.manual_seed(seed)


@contextmanager
def own_random_state(device: torch.device) -> Iterator[None]:
    """Seeding inside the block leaves the caller's random streams as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def random_position(device: torch.device) -> bytes:
    """Where torch's random streams stand."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return b"".join(state.numpy().tobytes() for state in states)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_usable(device: torch.device) -> bool:
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def triton_version() -> str | None:
    return next((found.version for found in metadata.distributions(name="triton")), None)


def memory_errors(device: torch.device) -> int:
    """How often this process has run out of device memory, also where that was handled."""
    return torch.cuda.memory_stats(device).get("num_ooms", 0) if device.type == "cuda" else 0


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also where that only caused it. torch gives its libraries' failures no type of their own."""
    return any(
        isinstance(cause, torch.OutOfMemoryError) or re.search("CUDA.* out of memory|_ALLOC_FAILED", str(cause))
        for cause in with_causes(error)
    )


@contextmanager
def captures_completed(device: torch.device) -> Iterator[None]:
    """Waits for the GPU after each capture of a CUDA graph.

    In torch 2.11, a capture zeroes the graph's position in the random stream, on a CUDA stream of its own. On a busy
    GPU that can land after the first replay has set the position, which then draws the seed's first numbers again.
    """
    end = torch.cuda.CUDAGraph.capture_end

    def end_and_wait(graph: torch.cuda.CUDAGraph) -> None:
        end(graph)
        synchronize(device)

    with patch.object(torch.cuda.CUDAGraph, "capture_end", end_and_wait):
        yield


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Spares each `release_memory` in the block a walk over all that was imported."""
    already = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not already:
            gc.unfreeze()
