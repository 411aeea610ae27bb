"""The snapshot file: a NumPy `.npz` of plain arrays, one of them its description. Reading it runs no code."""

import zipfile
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import torch
from msgspec import Meta, Struct
from torch import Tensor

from torchqual._util.errors import first_line

FORMAT = 1
DESCRIPTION = "description"
MOST_BYTES = 2**28
Index = Annotated[int, Meta(ge=0)]
"""Of an array in the file."""


class SnapshotError(ValueError):
    """The file cannot be read."""


class Kept(Struct):
    """A sample of one tensor's elements."""

    shape: tuple[int, ...]
    dtype: str
    count: Annotated[int, Meta(ge=1)]
    """About how many elements the sample has."""
    eager: Index
    golden: Index | None
    means: Index | None
    """Of golden, over stretches that cover every element."""
    noise: list[tuple[Index, Index]]
    """Eager and golden on slightly changed inputs."""


class Choice(Struct):
    chosen: Index
    scores: Index
    shape: tuple[int, ...]


class Call(Struct):
    tensors: dict[str, Kept]
    values: dict[str, str]
    """A digest of each leaf that is no tensor."""
    course: str
    """A digest of the target's discrete arguments, step by step."""
    choices: list[Choice]


class Description(Struct):
    format: int
    torch: str
    device: str
    inputs: str
    weights: dict[str, str]
    calls: list[Call]


class _Header(Struct):
    format: int


class Arrays:
    def __init__(self, arrays: dict[str, np.ndarray] | None = None) -> None:
        self.arrays = arrays or {}

    def add(self, tensor: Tensor) -> int:
        wide = tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
        self.arrays[str(len(self.arrays))] = wide.numpy(force=True)
        return len(self.arrays) - 1

    def __getitem__(self, index: int) -> Tensor:
        if str(index) not in self.arrays:
            raise SnapshotError(f"it lacks its array {index}")
        return torch.from_numpy(self.arrays[str(index)])


def write_snapshot(path: Path, description: Description, arrays: Arrays) -> None:
    described = {DESCRIPTION: np.frombuffer(msgspec.json.encode(description), np.uint8)}
    np.savez_compressed(path, **(described | arrays.arrays))  # type: ignore[arg-type]


def read_snapshot(path: Path) -> tuple[Description, Arrays]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > MOST_BYTES:
                raise ValueError(f"it holds over {MOST_BYTES // 2**20} MiB")
        with np.load(path, allow_pickle=False) as loaded:
            arrays = dict(loaded)
        text = arrays.pop(DESCRIPTION).tobytes()
        if (version := msgspec.json.decode(text, type=_Header).format) > FORMAT:
            raise ValueError(f"it has format {version}; upgrade torchqual to read it")
        return msgspec.json.decode(text, type=Description), Arrays(arrays)
    except Exception as error:  # zip, zlib, NumPy and JSON each have errors of their own
        raise SnapshotError(first_line(error)) from None
