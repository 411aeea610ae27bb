"""The whole rule on a video, beside a NumPy mean/p99 gate, dynamo's `same` and reading the tensors once."""

import argparse
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from torchqual import compare
from torchqual._util.devices import synchronize
from torchqual.comparison import fused
from torchqual.plugin.environment import resolve_device


def video(frames: int, device: torch.device) -> list[Tensor]:
    """Candidate and eager in bf16, each a rounding or two from golden."""
    shape = (frames, 3, 720, 1280)
    sides = [torch.empty(shape, dtype=dtype, device=device) for dtype in (torch.bfloat16,) * 2 + (torch.float32,)]
    for frame in range(frames):
        golden = sides[2][frame].uniform_(-1, 1)
        for side in sides[:2]:
            side[frame] = golden + 0.003 * torch.randn_like(golden)
    return sides


def seconds(work: Callable[[], Any], device: torch.device, rounds: int) -> float:
    times = []
    for _ in range(rounds):
        synchronize(device)
        started = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def extra_mib(work: Callable[[], Any], device: torch.device) -> float:
    def resident(key: str) -> int:
        return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 2**10

    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = torch.cuda.memory_allocated(device) if on_gpu else resident("VmRSS")
    work()
    return ((torch.cuda.max_memory_allocated(device) if on_gpu else resident("VmHWM")) - before) / 2**20


def report(frames: int, device: torch.device, rounds: int, *, others: bool) -> None:
    from torch._dynamo.utils import same

    candidate, eager, golden = video(frames, device)

    def rule() -> None:
        assert compare(candidate, eager, golden=golden).passed

    def numpy_gate() -> None:
        apart = np.abs(candidate.float().cpu().numpy() - eager.float().cpu().numpy())
        apart.mean(), np.quantile(apart, 0.99)

    if device.type == "cuda":
        rule()
        with patch.object(fused.Kernel, "trusted", False):
            print(f"without its kernel, the rule takes {seconds(rule, device, rounds) * 1e3:,.0f} ms")
        fused.Kernel.seen = fused.WORTH_ELEMENTS
        print(f"its first use of the kernel takes {seconds(rule, device, 1):.2f} s")
    memory, ours = extra_mib(rule, device), seconds(rule, device, rounds)
    assert fused.Kernel.trusted
    print(f"{frames}×3×720×1280 on {device}: the rule takes {ours * 1e3:,.1f} ms and {memory:.0f} MiB more memory")
    rivals: dict[str, Callable[[], Any]] = {
        "NumPy mean and p99": numpy_gate,
        "dynamo's same": lambda: same(eager, candidate, golden, log_error=lambda *_: None),
        "reading the three tensors": lambda: [tensor.amax() for tensor in (candidate, eager, golden)],
    }
    for name, work in rivals.items() if others else ():
        theirs = seconds(work, device, 1 if work is numpy_gate else rounds)
        print(f"  {name}: {theirs * 1e3:,.1f} ms, {theirs / ours:.3g} times the rule's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--frames", type=int, default=81)
    parser.add_argument("--larger", type=int, default=10, help="then the rule alone, at this multiple (0: not)")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    report(args.frames, resolve_device(args.device), args.rounds, others=True)
    if args.larger:
        report(args.frames * args.larger, resolve_device(args.device), 1, others=False)
