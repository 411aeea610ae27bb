"""A folder of packages, one for each shape bucket, as one callable."""

import os
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from torchqual._util.errors import ContractError, PackageError
from torchqual.recipes.packages.archive import check_whole
from torchqual.recipes.packages.handle import Package
from torchqual.recipes.packages.shared_weights import WEIGHTS, Constants

INDEX = "buckets.json"
FORMAT = 1


class _Index(msgspec.Struct):
    format: int
    buckets: list[str]


class Dispatcher:
    """Sends each call to the first package that accepts it. It loads on first use, and pickles as its path."""

    __module__ = "torchqual"  # which pickles then name

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        packages = {name: Package(self.path / f"{name}.pt2") for name in _read_index(self.path)}
        self._written: dict[str, str] | None = {}
        for package in packages.values():
            if package.contract is None:
                raise PackageError(f"{package.path} has no input contract, so no call could be routed to it")
            if self._written is None or package._written is None:
                self._written = None
            else:
                self._written |= package._written
        if (self.path / WEIGHTS).is_file():  # now, so that workers which are forked later do not each have to
            check_whole(self.path / WEIGHTS, "weights file")
        self._join(packages, Constants(self.path / WEIGHTS, read_only=self._written == {}))

    def _join(self, packages: dict[str, Package], constants: Constants) -> None:
        """Put the packages on the same constants, so that a buffer which they write to is one buffer."""
        self._constants = constants
        self.buckets = {name: package._copy_on(constants) for name, package in packages.items()}
        self.packages = tuple(self.buckets.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self.path),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Dispatcher":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._join(self.buckets, self._constants.fork(list((self._written or {}).values())))
        return twin

    def __repr__(self) -> str:
        return f"Dispatcher({str(self.path)!r})"

    def load(self, device: torch.device | str = "cpu") -> None:
        """Load every package now, so that no call has to."""
        for package in self.packages:
            package.load(device)

    def unload(self) -> None:
        """Let go of the loaded packages. Their state is kept, and the next call loads them again."""
        for package in self.packages:
            package.unload()

    def state(self) -> dict[str, Tensor] | None:
        """Copies of the buffers and parameters that the packages write to, by name. None if they do not say which."""
        return None if self._written is None else self._constants.current(self._written)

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
    (folder / INDEX).write_bytes(msgspec.json.encode(_Index(FORMAT, names)))


def _read_index(folder: Path) -> list[str]:
    try:
        index = msgspec.json.decode((folder / INDEX).read_bytes(), type=_Index)
    except (OSError, msgspec.DecodeError) as error:
        raise PackageError(f"{folder} is not a folder of buckets: its {INDEX} cannot be read ({error})") from error
    if index.format > FORMAT:
        raise PackageError(f"{folder} has format {index.format}; upgrade torchqual to read it")
    return index.buckets
