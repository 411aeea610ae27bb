"""On and off, by environment variable."""

import os

_VALUES = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def read_switch(name: str, default: bool) -> bool:
    """A misspelt value is an error: an operator who sets a switch must not be ignored."""
    value = os.environ.get(name, "").strip().lower()
    if value and value not in _VALUES:
        raise ValueError(f"{name}={os.environ[name]!r}: set it to 1 or 0")
    return _VALUES.get(value, default)
