"""Files that are replaced whole or not at all, and folders that only their owner can read."""

import pickle
import uuid
from pathlib import Path
from typing import Any


def write_bytes(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))


def write_pickle(path: Path, value: object) -> None:
    """For the processes of one run, inside a private folder."""
    write_bytes(path, pickle.dumps(value))


def read_pickle(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def private_folder(path: Path) -> Path:
    """Missing parents are as private as it is."""
    if not path.parent.exists():
        private_folder(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)
    return path
