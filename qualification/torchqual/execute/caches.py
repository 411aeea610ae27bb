"""A variant's own compile cache, taken to another folder."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def carried_cache(folder: Path) -> Iterator[None]:
    """A copy under another name, with the original out of reach, so that nothing can lean on the old path."""
    home, hidden, away = (folder / name for name in ("cache", "cache-hidden", "cache-folder"))
    home.mkdir(exist_ok=True)
    shutil.copytree(home, away, dirs_exist_ok=True)
    slots = {slot: slot.read_bytes() for slot in folder.glob("package-*")}
    for slot, path in slots.items():
        slot.write_bytes(path.replace(os.fsencode(home), os.fsencode(away), 1))
    home.rename(hidden)
    try:
        yield
    finally:
        shutil.rmtree(home, ignore_errors=True)
        hidden.rename(home)
        shutil.rmtree(away, ignore_errors=True)
        for slot, path in slots.items():
            slot.write_bytes(path)


def add_to_cache(own: Path, shared: Path) -> None:
    """Copy what `shared` lacks. Entries are named by their content, and each appears whole, so runs may share it."""
    for source in own.rglob("*"):
        target = shared / source.relative_to(own)
        if source.is_file() and source.suffix != ".lock" and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            # Inductor reads every file in an entry's folder, except those whose names start with a dot.
            partial = target.with_name(f".{uuid.uuid4().hex}.tmp")
            if source.name.startswith("__grp__"):  # Triton lists a kernel's files by their absolute paths
                partial.write_bytes(source.read_bytes().replace(os.fsencode(own), os.fsencode(shared)))
            else:
                shutil.copy(source, partial)
            partial.replace(target)
