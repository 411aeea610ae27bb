"""Listening to torch's log, where it keeps no other record."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def listen(logger_name: str, level: int, marker: str, heard: Callable[[str], None]) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    own, shown = logger.level, logger.getEffectiveLevel()

    def hear(record: logging.LogRecord) -> bool:
        if marker in str(record.msg):
            heard(record.getMessage())
        return record.levelno >= shown

    logger.setLevel(min(level, shown))
    logger.addFilter(hear)
    try:
        yield
    finally:
        logger.removeFilter(hear)
        logger.setLevel(own)
