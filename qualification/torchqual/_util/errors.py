"""The errors that users catch. Each names its cause, and how to mend it."""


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
    return f"{type(error).__name__}: {lines[0][:500]}" if lines else type(error).__name__
