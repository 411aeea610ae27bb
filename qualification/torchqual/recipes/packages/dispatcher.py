"""A folder of packages, one for each shape bucket, as one callable."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from torchqual._util.errors import ContractError, PackageError
from torchqual.recipes.packages.handle import Package

INDEX = "buckets.json"
FORMAT = 1


class Dispatcher:
    """Sends each call to the first package that accepts it. It loads on first use, and pickles as its path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        self.buckets = {name: Package(self.path / f"{name}.pt2") for name in _read_index(self.path)}
        self.packages = tuple(self.buckets.values())
        for package in self.packages:
            if package.contract is None:
                raise PackageError(f"{package.path} has no input contract, so no call could be routed to it")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self.path),)

    def __repr__(self) -> str:
        return f"Dispatcher({str(self.path)!r})"

    def load(self, device: torch.device | str = "cpu") -> None:
        """Load every package now, so that no call has to."""
        for package in self.packages:
            package.load(device)

    def bucket_of(self, *args: Any, **kwargs: Any) -> str:
        """The name of the bucket that takes this call. If none does, ContractError gives the reason of each."""
        refusals = []
        for name, package in self.buckets.items():
            assert package.contract is not None
            try:
                package.contract.admit(args, kwargs)
            except ContractError as error:
                refusals.append(f"{name}: {error}")
            else:
                return name
        raise ContractError(f"no bucket accepts this call. {'; '.join(refusals)}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.buckets[self.bucket_of(*args, **kwargs)](*args, **kwargs)


def write_index(folder: Path, names: list[str]) -> None:
    (folder / INDEX).write_text(json.dumps({"format": FORMAT, "buckets": names}))


def _read_index(folder: Path) -> list[str]:
    try:
        index = json.loads((folder / INDEX).read_text())
        newer, names = index["format"] > FORMAT, list(index["buckets"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PackageError(f"{folder} is not a folder of buckets: its {INDEX} cannot be read ({error})") from error
    if newer:
        raise PackageError(f"{folder} has format {index['format']}; upgrade torchqual to read it")
    return names
