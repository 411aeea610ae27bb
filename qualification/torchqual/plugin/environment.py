"""The device that a run speaks for, and the versions around it."""

import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

from torchqual._util.devices import triton_version
from torchqual._util.limits import usable_cores
from torchqual._util.report_files import PAGE, RECORD
from torchqual._util.version import __version__
from torchqual.report.model import Environment

LIBRARIES = (
    *("accelerate", "diffusers", "flash-attn", "numpy", "onnxruntime", "peft", "timm"),
    *("torchao", "torchaudio", "torchvision", "transformers", "xformers"),
)
VARIABLES = re.compile(
    r"(TORCHINDUCTOR|TORCHDYNAMO|PYTORCH|TRITON|CUBLAS|ATEN|ONEDNN)_(?!.*(_DIR|_HOME|_PATH)$)\w+|OMP_NUM_THREADS"
)


def resolve_device(requested: str | None, worker: int | None = None) -> torch.device:
    """Raises ValueError for a device that is absent. Plain `cuda` spreads pytest-xdist's workers over the GPUs."""
    try:
        device = torch.device(requested or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"{requested!r} is not a device that torchqual supports; give cpu, cuda or cuda:N")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise ValueError(f"the device {requested!r} is absent: torch {torch.__version__} sees {count} CUDA devices")
    return torch.device("cuda", worker % count) if device.index is None and worker is not None else device


def child_environment(device: torch.device, scratch: Path) -> dict[str, str]:
    """Variables that make children quicker and change no result."""
    # Idle OpenMP threads spin by default, on cores that the neighbours need.
    wanted = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")} if device.type == "cuda" else {}
    # In a read-only image without bytecode, each child, worker and compiler probe would compile torch's source again.
    if not os.path.exists(importlib.util.cache_from_source(torch.__file__)):
        wanted |= {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    return wanted


def describe_environment(device: torch.device, root: Path, report: Path | None = None) -> Environment:
    on_gpu = device.type == "cuda"
    commit = _output(["git", "rev-parse", "HEAD"], root)
    driver = _output(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"], root) if on_gpu else None
    return Environment(
        device_name=torch.cuda.get_device_name(device) if on_gpu else _processor(),
        cores=usable_cores(),
        driver=driver and driver.split()[0],
        cuda=torch.version.cuda,
        torch=str(torch.__version__),
        triton=triton_version(),
        python=platform.python_version(),
        torchqual=__version__,
        commit=commit,
        uncommitted_changes=bool(commit) and _has_changes(root, report),
        compiler=(_output([os.environ.get("CXX", "g++"), "--version"], root) or "").partition("\n")[0] or None,
        libraries=_libraries(on_gpu),
        variables={name: value[:200] for name, value in sorted(os.environ.items()) if VARIABLES.fullmatch(name)},
    )


def _libraries(on_gpu: bool) -> dict[str, str]:
    found = {}
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = str(importlib.metadata.version(name))
    with suppress(RuntimeError):  # torch raises where the library is not the one that it was built for
        if on_gpu and (cudnn := torch.backends.cudnn.version()):
            found["cuDNN"] = str(cudnn)
    return found


def _has_changes(root: Path, report: Path | None) -> bool:
    """A report that is kept in git does not count: this very run has begun to replace it."""
    top = _output(["git", "rev-parse", "--show-toplevel"], root)
    paths = [":/"]
    if top and report and report.resolve().is_relative_to(top):
        folder = report.resolve().relative_to(top)
        paths += [f":(top,exclude,literal){folder / name}" for name in (RECORD, PAGE)]
    return bool(_output(["git", "status", "--porcelain", "--untracked-files=no", "--", *paths], root))


def _processor() -> str:
    found = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def _output(command: list[str], folder: Path) -> str | None:
    try:
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True, timeout=30
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
