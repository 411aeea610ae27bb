"""One package, loaded on one device."""

import logging
import platform
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchqual._compat.aoti import (
    load_package,
    load_package_directly,
    result_layout,
    run_package,
    without_autocast,
    x86_extensions,
)
from torchqual.recipes.packages.archive import build_machine
from torchqual.recipes.packages.shared_weights import Constants, WeightTable

DEVICE_CODE = (".cubin", ".fatbin", ".hsaco", ".spv")

log = logging.getLogger(__name__)


class Runner:
    """torch's runner serves one call at a time. `device_index` is -1 for the CPU."""

    def __init__(self, path: Path, device_index: int, members: Sequence[str], *, ours: bool) -> None:
        self.device_index = device_index
        self.weights: WeightTable | None = None
        self._lock = threading.Lock()
        # Weights in files of their own are for torch's loader to attach.
        plain = ours and not any("/data/weights/" in name for name in members)
        if plain:
            _warn_of_another_machine(path, device_index)
        before = _extracted_folders()
        with self._on_device():
            self._loaded = [(load_package_directly if plain else load_package)(path, device_index)]
        self._result_layout = result_layout(self._loaded[0])
        # Unlike atexit, this also runs when a multiprocessing worker ends.
        Finalize(self, self._loaded.clear, exitpriority=0)
        fresh = _extracted_folders() - before
        if len(fresh) == 1:
            # A mapped library needs no file, so not even a kill leaves the weights behind. GPU kernels are read at
            # their first launch, and torch removes those and the folder itself.
            for file in list(fresh.pop().rglob("*")):
                if file.is_file() and not file.name.endswith(DEVICE_CODE):
                    file.unlink()

    def attach(self, constants: Constants, keys: Mapping[str, str], *, complete: bool) -> None:
        with self._on_device():
            self.weights = constants.attach(self._loaded[0], keys, self.device_index, complete=complete)

    def run(self, tensors: list[Tensor]) -> Any:
        """Autocast would change the dtype that a library call returns, and the next kernel would misread it."""
        with self._lock, self._on_device(), without_autocast():
            return run_package(self._loaded[0], tensors, self._result_layout)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Like `run`, for a package without a contract: torch picks the tensors from the arguments."""
        with self._lock, self._on_device(), without_autocast():
            return self._loaded[0](*args, **kwargs)

    def _on_device(self) -> AbstractContextManager[object]:
        """torch's loader sets the thread's device for good, and its runner takes the stream of the current one."""
        return nullcontext() if self.device_index < 0 else torch.cuda.device(self.device_index)


def _warn_of_another_machine(path: Path, device: int) -> None:
    built = build_machine(path)
    wanted = built.get("AOTI_CPU_ISA", "").lower().split() if platform.machine() == "x86_64" else []
    if lacking := [name for name in wanted if name.startswith(("avx", "amx")) and name not in x86_extensions()]:
        log.warning("%s was compiled for a CPU with %s, which this one lacks", path, ", ".join(lacking))
    if device >= 0 and not torch.version.hip:
        ours = "{}{}".format(*torch.cuda.get_device_capability(device))
        if (theirs := built.get("AOTI_COMPUTE_CAPABILITY") or ours) != ours:
            log.warning("%s was compiled for compute capability %s, and this GPU has %s", path, theirs, ours)


def _extracted_folders() -> set[Path]:
    """Where torch's loader unpacked the libraries that this process has mapped."""
    files = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    libraries = [Path(file) for file in files if "/data/aotinductor/" in file and file.endswith(".so")]
    folders = {library.parents[4] for library in libraries}
    # An older torch always unpacks into /tmp. A newer one follows TMPDIR, and names the folder.
    return {folder for folder in folders if folder.parent == Path("/tmp") or folder.name.startswith("aotinductor_")}
