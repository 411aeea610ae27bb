"""Attribute replacements that can be undone without undoing anyone else's."""

from collections.abc import Iterable
from types import TracebackType
from typing import Any, Self

from torchqual._util.errors import first_line

_INHERITED = object()


class Patches:
    """Applies every `(owner, name, value)`, or none."""

    def __init__(self, changes: Iterable[tuple[Any, str, Any]]) -> None:
        self._applied: list[tuple[Any, str, Any, Any]] = []
        try:
            for owner, name, value in changes:
                # Listed first, since a __setattr__ may store the value and then raise.
                self._applied.append((owner, name, value, vars(owner).get(name, _INHERITED)))
                setattr(owner, name, value)
        except BaseException as error:
            self._close_after(error)
            raise

    def close(self) -> None:
        """Restore each attribute that still has our value. The others are tried again by the next `close()`."""
        errors: list[Exception] = []
        for index, (owner, name, value, before) in reversed(list(enumerate(self._applied))):
            if vars(owner).get(name) is not value:
                continue
            try:
                if before is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, before)
            except Exception as error:
                errors.append(error)
            else:
                del self._applied[index]
        if errors:
            for later in errors[1:]:
                errors[0].add_note(f"Cleaning up also failed: {first_line(later)}")
            raise errors[0]

    def _close_after(self, first: BaseException) -> None:
        try:
            self.close()
        except Exception as error:
            first.add_note(f"Cleaning up also failed: {first_line(error)}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self._close_after(error)
