"""Copying a built package, or folder of buckets, to the path that a service loads it from."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from torchqual._util.errors import DeclarationError
from torchqual.declare.variant import Example
from torchqual.recipes.packages.dispatcher import INDEX

StrPath = str | os.PathLike[str]


def delivered(example: Example, build: Callable[[], Path], path: StrPath | None) -> Path:
    """The package to load: the result of `build()`, or its copy at `path`.

    A qualification builds once for all its processes, and leaves `path` alone until the variant has passed.
    """
    require_one_target(example, path)
    if example.store is None:
        return build() if path is None else ship(build(), Path(path))
    slot = example.store.next_slot()
    if not slot.exists():
        slot.write_bytes(os.fsencode(build()))
    built = Path(os.fsdecode(slot.read_bytes()))
    if path is not None:
        _check_destination(built, Path(path))
        example.store.ship_after_pass(built, path)
    return built


def require_one_target(example: Example, path: StrPath | None) -> None:
    if path is not None and example.one_of_several:
        raise DeclarationError(
            f"one path cannot hold the packages of several targets; write the variant as a function, and apply a "
            f"recipe to each part, as in aoti(path=...)(model, example.parts[{example.target!r}])"
        )


def ship(built: Path, path: Path) -> Path:
    """Copy a `.pt2` or a folder of buckets to `path`. Nothing there is replaced before every file has been copied."""
    path = path.resolve()
    _check_destination(built, path)
    if built.is_dir():
        # File by file, so that nothing else in the folder is touched; the index, which makes it a set, goes last.
        files = sorted(built.iterdir(), key=lambda file: file.name == INDEX)
        folder, sources = path, {file.name: file for file in files}
    else:
        folder, sources = path.parent, {path.name: built}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for name, source in sources.items():
            shutil.copy(source, Path(scratch, name))
        for name in sources:
            Path(scratch, name).replace(folder / name)
    return path


def _check_destination(built: Path, path: Path) -> None:
    if built.is_dir() and path.is_file():
        raise DeclarationError(f"path={os.fspath(path)!r} is a file; buckets writes a folder")
    if built.is_file() and path.is_dir():
        raise DeclarationError(f"path={os.fspath(path)!r} is a folder; aoti writes one .pt2 file")
