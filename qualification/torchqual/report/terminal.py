"""The summary table for a terminal."""

import re

from torchqual.report import text
from torchqual.report.model import Report


def printable(words: str) -> str:
    """One line, without control characters."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in words)


def defused(words: str, after: str = "") -> str:
    """With a backslash in whatever GitHub Actions would obey: `::` at the start of a line, and `##[` anywhere.

    `after` is what the line already holds.
    """
    words = re.sub(r"([\r\n][^\S\r\n]*)::", r"\1\\::", words.replace("##[", "##\\["))
    return words if after.strip() else re.sub(r"^([^\S\r\n]*)::", r"\1\\::", words)


def line(words: str) -> str:
    """Safe to print, whatever it holds."""
    return defused(printable(words))


def summary(report: Report) -> list[str]:
    report = text.presented(report)
    results = text.worst_first(report)
    rows = [list(text.COLUMNS), *([printable(cell) for cell in text.row(result)] for result in results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join(
            cell.ljust(width) if at < 3 else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    reasons = [
        f"{text.verdict_label(result)} {result.label}: {words}"
        for result in results
        for words in (
            result.known_failure,
            *(cause.partition("\n")[0] for cause in text.causes(result)),
            result.diagnosis.summary if result.diagnosis else None,
        )
        if words
    ]
    lines = [
        *text.speaks_for(report),
        *(table if results else []),
        *reasons,
        *text.caveat_lines(report),
        *text.cure_lines(report),
        *text.choice_lines(report),
        *text.slowdown_lines(report),
        *text.kept_lines(report),
        *report.reasons,
        *text.difference_lines(report),
        *text.left_out(report),
    ]
    return list(map(line, lines))
