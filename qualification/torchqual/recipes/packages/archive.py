"""The `.pt2` file: a zip that holds the compiled library, and torchqual's description of it."""

import json
import mmap
import shutil
import struct
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from torchqual._util.errors import PackageError

DESCRIPTION = "extra/torchqual.json"
PT_GNU_STACK, PF_X = 0x6474E551, 1


def finish(raw: Path, path: Path, description: dict[str, Any]) -> None:
    """Write `raw` to `path` with the description added and no library asking for an executable stack."""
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
        archive.writestr(f"{root}/{DESCRIPTION}", json.dumps(description))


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


def inspect_package(path: Path) -> tuple[list[str], dict[str, Any] | None]:
    """The members' names, and the description if torchqual built it. Runs none of its code."""
    if not path.is_file():
        raise PackageError(f"the package {path} does not exist")
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            found = [name for name in names if name.endswith(DESCRIPTION)]
            description = json.loads(archive.read(found[0])) if found else None
    except (zipfile.BadZipFile, ValueError) as error:
        raise PackageError(f"{path} is not a whole .pt2 package: {error}") from error
    if not any("aotinductor/" in name for name in names):
        raise PackageError(f"{path} holds no AOTInductor code; `torch.export.save` alone does not compile")
    return names, description
