"""What a child process is told, and how it finds the declaration."""

import importlib
import importlib.util
import json
import sys
import time
from dataclasses import asdict, dataclass
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Job:
    phase: str
    """reference, build, warm, folder, artifacts or diagnose."""
    modules: list[tuple[str, str]]
    """Name and file of each conftest.py, and last of the test module."""
    names: list[str]
    """The path of attributes from that module to the class."""
    variant: str
    device: str
    options: dict[str, Any]
    settings: dict[str, Any]
    compiler: str
    """Dynamo's and Inductor's changed settings, pickled and in hexadecimal."""
    shared: str
    """The folder of what all the class's variants share."""
    reference: str
    unquantised: str
    """The full-precision reference, which differs from `reference` for a lossy variant."""
    folder: str
    failures: str
    """Where a failure leaves its tensors and script."""
    sweep: bool = False
    timed: bool = False
    latency: bool = False
    slack: int = 0

    def save(self) -> Path:
        path = Path(self.folder, f"{self.phase}.job")
        path.write_text(json.dumps(asdict(self)))
        return path

    @classmethod
    def load(cls, path: Path) -> "Job":
        return cls(**json.loads(path.read_text()))

    def file(self, suffix: str) -> Path:
        return Path(self.folder, f"{self.phase}.{suffix}")

    def wait_for_quiet(self) -> None:
        """In the child: say that it is ready to time, and wait until the scheduler has let all the others be still."""
        self.file("ready").touch()
        while not self.file("go").exists():
            time.sleep(0.02)

    def declaration(self) -> Any:
        modules = [_import(name, Path(file)) for name, file in self.modules]
        return reduce(getattr, self.names, modules[-1])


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
