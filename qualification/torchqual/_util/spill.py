"""Recorded tensors in mapped files, so that memory does not grow with the number of calls.

They stay ordinary tensors, which nobody may write to. Whoever has read a large one calls `page_out` on it.
"""

import ctypes
import io
import mmap
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.utils.serialization import config as serialization

from torchqual._util.pages import advise
from torchqual._util.tree import has_storage

LEAST_BYTES = 2**20
ROOM_BYTES = 2**24
"""What one recording may keep in memory."""

_mapped: "weakref.WeakValueDictionary[int, UntypedStorage]" = weakref.WeakValueDictionary()
"""By address. Dropping the pages of any other memory would lose its contents."""
_annex: ContextVar["_Annex | None"] = ContextVar("annex", default=None)


class Spill:
    """Takes the tensors of one recording."""

    def __init__(self) -> None:
        self.room = ROOM_BYTES

    def add(self, tensors: Iterable[Tensor]) -> None:
        large = {id(each): each for each in tensors if _is_large(each) and _mapping(each) is None}
        size = sum(each.nbytes for each in large.values())
        if size <= self.room:
            self.room -= size
            return
        with suppress(OSError, RuntimeError):  # a full disk costs only the memory
            _move_to_a_file(list(large.values()))


def page_out(*values: object) -> None:
    for value in values:
        if isinstance(value, Tensor) and _is_large(value):
            _drop_pages(_mapping(value))


@contextmanager
def destined_for(path: Path) -> Iterator[None]:
    """What spills meanwhile stays in a folder beside `path`, so that saving it there need not write it again."""
    annex = _Annex(path)
    shutil.rmtree(annex.folder, ignore_errors=True)  # of an attempt that was killed or thrown away
    annex.folder.mkdir(parents=True)
    token = _annex.set(annex)
    try:
        yield
    finally:
        _annex.reset(token)
        for file in set(annex.folder.iterdir()) - (annex.needed if path.exists() else set()):
            file.unlink()


def save(value: object, path: Path, pickle_module: ModuleType = pickle) -> None:
    """The file appears whole."""
    partial, annex = path.with_suffix(".partial"), _annex.get()
    pickling = annex.referring(pickle_module) if annex and annex.path == path else pickle_module
    try:
        with _PagingOut(io.FileIO(partial, "w")) as file, serialization.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
            torch.save(value, file, pickling)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path) -> Any:
    return torch.load(path, weights_only=False, mmap=True, map_location=lambda storage, _: _noted(storage))


@dataclass
class _File:
    """Is unpickled as its mapping, which the tensors in it share."""

    path: Path
    size: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _mapping_of, (self.path, self.size)


class _Annex:
    """The files that a saved value refers to."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.with_name(f"tensors-of-{path.stem}")
        self.places: weakref.WeakKeyDictionary[UntypedStorage, tuple[_File, slice]] = weakref.WeakKeyDictionary()
        self.needed: set[Path] = set()

    def referring(self, pickle_module: Any) -> Any:
        """A pickle module that writes down where a tensor lies, in place of its bytes."""
        places, needed = self.places, self.needed

        class Pickler(pickle_module.Pickler):
            def reducer_override(self, value: object) -> Any:
                if type(value) is not Tensor or not _is_large(value) or value.untyped_storage() not in places:
                    return NotImplemented
                file, span = places[value.untyped_storage()]
                needed.add(file.path)
                return _tensor_in, (file, span, value.dtype, value.storage_offset(), value.shape, value.stride())

        return SimpleNamespace(__name__=pickle_module.__name__, Pickler=Pickler)


class _PagingOut(io.BufferedWriter):
    def write(self, data: Any) -> int:
        count = super().write(data)
        if count >= LEAST_BYTES:
            _drop_pages(_mapped.get(np.frombuffer(data, np.uint8).ctypes.data))
        return count


def _move_to_a_file(tensors: list[Tensor]) -> None:
    spans, annex = [], _annex.get()
    with tempfile.NamedTemporaryFile(
        prefix="torchqual-", dir=annex.folder if annex else None, delete=not annex
    ) as file:
        for tensor in tensors:
            storage, start = tensor.untyped_storage(), file.seek(-file.tell() % mmap.PAGESIZE, io.SEEK_CUR)
            file.write((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
            spans.append(slice(start, file.tell()))
        file.flush()
        written = _File(Path(file.name), file.tell())
        whole = _mapping_of(written.path, written.size)
    for tensor, span in zip(tensors, spans, strict=True):
        with torch.inference_mode(tensor.is_inference()):
            tensor.set_(_noted(whole[span]), tensor.storage_offset(), tensor.shape, tensor.stride())
        if annex:
            annex.places[tensor.untyped_storage()] = written, span


def _mapping_of(path: Path, size: int) -> Any:
    return UntypedStorage.from_file(str(path), False, size)


def _tensor_in(whole: UntypedStorage, span: slice, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(_noted(whole[span]), *layout)


def _is_large(tensor: Tensor) -> bool:
    return has_storage(tensor) and tensor.is_cpu and tensor.nbytes >= LEAST_BYTES


def _mapping(tensor: Tensor) -> UntypedStorage | None:
    return _mapped.get(tensor.untyped_storage().data_ptr())


def _noted(storage: Any) -> Any:
    if storage.nbytes() >= LEAST_BYTES:
        _mapped[storage.data_ptr()] = storage
    return storage


def _drop_pages(storage: UntypedStorage | None) -> None:
    """The next read finds them in the file again."""
    if storage is not None:
        advise(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)
