"""Where a side's time goes: its top kernels, and a trace for Perfetto."""

import gzip
import os
import shutil
import uuid
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from torchqual._compat.slowdowns import naming_cpu_kernels
from torchqual.declare.subject import Side
from torchqual.declare.target import Arguments
from torchqual.report.measured import KernelTime, SideProfile
from torchqual.trial.timing import Passes

MOST_CALLS, MOST_KERNELS = 10, 15
OUTSIDE = "(Python, and code that the profiler does not name)"


def profile_side(name: str, side: Side, calls: list[Arguments], folder: Path) -> SideProfile:
    """One more pass over the first inputs, after the timed ones. The trace is left in `folder`."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself on stderr
    on_gpu, passes = side.subject.device.type == "cuda", Passes(name, side, calls[:MOST_CALLS])
    passes.run(passes.prepared(), probing=True)
    prepared = passes.prepared()
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with (
        nullcontext() if on_gpu else naming_cpu_kernels(),
        torch.profiler.profile(activities=activities) as profile,
        torch.profiler.record_function(OUTSIDE),
    ):
        passes.run(prepared)
    spent, launches = Counter[str](), Counter[str]()
    for event in profile.events() or ():
        if not on_gpu or (event.device_type == DeviceType.CUDA and not event.is_user_annotation):
            spent[event.name] += event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total
            launches[event.name] += 1
    count = launches[OUTSIDE] = len(prepared)
    return SideProfile(
        total_s=spent.total() / 1e6 / count,
        kernels=[
            KernelTime(name=kernel[:200], seconds=microseconds / 1e6 / count, launches=launches[kernel] / count)
            for kernel, microseconds in spent.most_common(MOST_KERNELS)
        ],
        trace=_leave_trace(profile, folder / f"{folder.name}-{name}-{uuid.uuid4().hex[:6]}.json"),
    )


def _leave_trace(profile: torch.profiler.profile, path: Path) -> str:
    packed = path.with_suffix(".json.gz")
    profile.export_chrome_trace(str(path))
    with path.open("rb") as plain, gzip.open(packed, "wb") as file:
        shutil.copyfileobj(plain, file)
    path.unlink()
    return packed.name
