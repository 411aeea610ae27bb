"""The `.pt2` file: a zip that holds the compiled library, and torchqual's description of it."""

import functools
import json
import mmap
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from torchqual._util.errors import ContractError, PackageError
from torchqual.recipes.packages.contract import FORMAT, Contract

DESCRIPTION = "extra/torchqual.json"
INITIAL_STATE = "torchqual/state.pt"  # not under extra/, all of which torch's own loader reads as text
PT_GNU_STACK, PF_X = 0x6474E551, 1


@dataclass(frozen=True)
class Description:
    contract: Contract
    result_types: tuple[str, ...]
    """The dataclasses in the result, as `module:name`."""
    constants: dict[str, str] | None = None
    """For a package without weights of its own: each constant's key in the weights file beside it."""
    written: dict[str, str] | None = None
    """The constants that the code writes to, each with its name in the model. The first release did not note them."""


class _Versioned(msgspec.Struct):
    format: int


class _Header(msgspec.Struct):
    contract: _Versioned


class FileIdentity(NamedTuple):
    path: Path
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> "FileIdentity":
        status = path.stat()
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns)


def finish(raw: Path, path: Path, description: Description, state: Mapping[str, Tensor] | None = None) -> None:
    """Write `raw` to `path` with the description and initial state added, and no need of an executable stack."""
    with zipfile.ZipFile(raw) as source, zipfile.ZipFile(path, "w") as archive:
        for member in source.infolist():
            if member.filename.endswith(".so"):
                with tempfile.TemporaryDirectory(dir=raw.parent) as scratch:
                    library = Path(source.extract(member, scratch))
                    clear_executable_stack(library)
                    archive.write(library, member.filename)
            else:
                with source.open(member) as reader, archive.open(member.filename, "w", force_zip64=True) as writer:
                    shutil.copyfileobj(reader, writer)
        root = source.namelist()[0].split("/")[0]
        archive.writestr(f"{root}/{DESCRIPTION}", msgspec.json.encode(description))
        if state:
            torch.save(dict(state), saved := raw.with_name("state.pt"))
            archive.write(saved, f"{root}/{INITIAL_STATE}")


def initial_state(path: Path, device: str) -> dict[str, Tensor]:
    """The values that the constants which a package writes to had when it was built."""
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as scratch:
        (name,) = (name for name in archive.namelist() if name.endswith(INITIAL_STATE))
        return torch.load(archive.extract(name, scratch), map_location=device, weights_only=True)


def clear_executable_stack(library: Path) -> None:
    """The assembler marks the embedded weights as needing one, and glibc 2.41 and SELinux then refuse the library."""
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as elf:
        (table,) = struct.unpack_from("<Q", elf, 0x20)
        size, count = struct.unpack_from("<HH", elf, 0x36)
        for entry in range(table, table + size * count, size):
            kind, flags = struct.unpack_from("<II", elf, entry)
            if kind == PT_GNU_STACK:
                struct.pack_into("<I", elf, entry + 4, flags & ~PF_X)


def build_machine(path: Path) -> dict[str, str]:
    """What torch noted of the machine that compiled the package."""
    with zipfile.ZipFile(path) as archive:
        found = [name for name in archive.namelist() if name.endswith("wrapper_metadata.json")]
        return json.loads(archive.read(found[0])) if found else {}


def inspect_package(path: Path) -> tuple[list[str], Description | None]:
    """The members' names, and the description if torchqual built it. Runs none of its code."""
    if path.is_dir():
        raise PackageError(f"{path} is a folder, not a package; open a folder of buckets with `Dispatcher`")
    if not path.is_file():
        raise PackageError(f"the package {path} does not exist")
    check_whole(path, ".pt2 package")
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        found = [archive.read(name) for name in names if name.endswith(DESCRIPTION)]
    if not any("aotinductor/" in name for name in names):
        raise PackageError(f"{path} holds no AOTInductor code; `torch.export.save` alone does not compile")
    if not found:
        return names, None
    try:
        version = msgspec.json.decode(found[0], type=_Header).contract.format
        if version > FORMAT:
            raise ContractError(f"the input contract of {path} has format {version}; upgrade torchqual to read it")
        return names, msgspec.json.decode(found[0], type=Description)
    except msgspec.DecodeError as error:
        raise PackageError(f"{path} has a description that cannot be read: {error}") from error


def check_whole(path: Path, what: str) -> None:
    """Raise PackageError unless every member of the zip matches its checksum. torch's loaders check none."""
    try:
        _read_every_member(FileIdentity.of(path), path.stat().st_ctime_ns)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise PackageError(f"{path} is not a whole {what}, so build or copy it again: {error}") from error


@functools.lru_cache(256)
def _read_every_member(file: FileIdentity, changed: int) -> None:
    """Once for each version of a file. A copy can keep the time of modification, but not that of `changed`."""
    with zipfile.ZipFile(file.path) as archive:
        for member in archive.infolist():
            with archive.open(member) as reader:
                # torch can be told to write no checksums, and then writes zero.
                while member.CRC and reader.read(2**22):
                    pass
