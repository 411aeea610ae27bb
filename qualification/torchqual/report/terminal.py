"""The summary table for a terminal."""

from typing import Any

from torchqual.report import text


def printable(words: str) -> str:
    """One line, without control characters."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in words)


def summary(report: dict[str, Any]) -> list[str]:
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
        f"{text.verdict_label(result)} {result['model']}[{result['variant']}]: {line}"
        for result in results
        for line in (
            result["known_failure"],
            *(cause.partition("\n")[0] for cause in text.causes(result)),
            result.get("diagnosis", {}).get("summary"),
        )
        if line
    ]
    lines = [
        *text.speaks_for(report),
        *(table if results else []),
        *reasons,
        *report["reasons"],
        *text.left_out(report),
    ]
    return [printable(line) for line in lines]
