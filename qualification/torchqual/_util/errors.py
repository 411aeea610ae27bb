"""The errors that users catch. Each names its cause, and how to mend it."""

import errno
import os
from collections.abc import Iterator

DISK_FULL = "a disk is full"


class DeclarationError(ValueError):
    """A model, its inputs, its target or a variant was declared wrongly."""


class PackageError(ValueError):
    """A file is not a package that can be loaded, or weights that a package holds were treated as the model's."""


class ContractError(ValueError):
    """A package was called with something that it was not built for."""


class GateError(RuntimeError):
    """The package could not be built, did not validate, or could not be swapped in."""


class RecompileLimitError(RuntimeError):
    """No graph of a region fits a call, and no other may be compiled."""


class WarmUpError(RuntimeError):
    """A declared shape is not ready to be served by compiled code."""


class ReportError(ValueError):
    """A file is not a report that this version can read."""


class UnsupportedTorchError(RuntimeError):
    """This torch lacks a private name that torchqual needs. That says nothing about the model."""


def first_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = f"{type(error).__name__}: {lines[0][:500]}" if lines else type(error).__name__
    return f"{text} ({DISK_FULL})" if DISK_FULL not in text and is_out_of_disk(error) else text


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def is_out_of_disk(error: BaseException) -> bool:
    """By the system's own words, which a C++ compiler prints too, far down in an error that has no number."""
    words = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
    return any(each in str(cause) for cause in with_causes(error) for each in words)
