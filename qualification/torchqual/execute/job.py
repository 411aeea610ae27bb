"""What a child process is told, and how it finds the declaration."""

import importlib.util
import sys
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from torchqual.findings import CheckId, Phase
from torchqual.findings.ids import TIMING_CHECKS


@dataclass(frozen=True)
class Location:
    """Where another process finds a declaration."""

    modules: list[tuple[str, str]]
    """Name and file of each conftest.py, and last of the test module."""
    names: list[str]
    """The path of attributes from that module to the class."""

    def load(self) -> Any:
        modules = [_import(name, Path(file)) for name, file in self.modules]
        return reduce(getattr, self.names, modules[-1])


@dataclass(frozen=True)
class Folders:
    shared: Path
    """What all the class's variants share."""
    own: Path
    failures: Path
    """Where a failure leaves its log, tensors and script."""
    memory: Path | None = None
    """Outlives the run, and keeps a sweep's failing input."""

    @property
    def exact_reference(self) -> Path:
        """The one without any lossy step."""
        return self.shared / "reference.pt"


@dataclass(frozen=True)
class Host:
    """How another process gets a test's fixtures."""

    arguments: tuple[str, ...]
    """Those of the user's own pytest run."""
    node: str
    """The class, as `file::name`."""
    test: str


@dataclass(frozen=True)
class Rank:
    number: int
    count: int
    meeting: Path


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    name: str
    update: bool

    @property
    def path(self) -> Path:
        return self.folder / f"{self.name}.npz"


@dataclass(frozen=True)
class Job:
    phase: Phase
    location: Location
    variant: str
    checks: frozenset[CheckId]
    """Those whose tests will run."""
    device: str
    options: dict[str, Any]
    settings: bytes
    """torch's and the compiler's. They may name the user's classes, so they are unpickled after the declaration."""
    environment: dict[str, str]
    folders: Folders
    reference: Path
    priority_drop: int = 0
    all_kernels: bool = False
    profiled: bool = False
    snapshot: Snapshot | None = None
    host: Host | None = None
    """Where the class has fixtures."""
    ranks: int | None = None
    rank: Rank | None = None
    """Which of them this process is."""

    @property
    def needs_own_process(self) -> bool:
        return bool(self.host or self.ranks)

    @property
    def timed(self) -> bool:
        return bool(self.checks & TIMING_CHECKS)

    def file(self, suffix: str) -> Path:
        return self.folders.own / f"{self.phase}.{suffix}"


def _import(name: str, file: Path) -> ModuleType:
    """Under the name that pytest gave it, which pickles and relative imports depend on."""
    if (known := sys.modules.get(name)) and known.__file__ == str(file):
        return known
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ImportError(f"{file} is not a Python module")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
