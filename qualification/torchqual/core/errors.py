"""Errors that name a mistake of the caller's, and how to mend it."""


class DeclarationError(ValueError):
    """A model, its inputs, its target or a variant was declared wrongly."""


def first_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0][:500]}" if lines else type(error).__name__
