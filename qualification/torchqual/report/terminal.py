"""The summary table for a terminal."""

from torchqual.report import text
from torchqual.report.model import Report


def printable(words: str) -> str:
    """One line, without control characters."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in words)


def summary(report: Report) -> list[str]:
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
        f"{text.verdict_label(result)} {result.label}: {line}"
        for result in results
        for line in (
            result.known_failure,
            *(cause.partition("\n")[0] for cause in text.causes(result)),
            result.diagnosis.summary if result.diagnosis else None,
        )
        if line
    ]
    lines = [
        *text.speaks_for(report),
        *(table if results else []),
        *reasons,
        *text.caveat_lines(report),
        *report.reasons,
        *text.left_out(report),
    ]
    return [printable(line) for line in lines]
