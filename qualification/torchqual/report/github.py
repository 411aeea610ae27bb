"""The job summary and annotations for GitHub Actions."""

import os
import re
from typing import Any

from torchqual.report import text
from torchqual.report.terminal import printable

Record = dict[str, Any]


def write_job_summary(report: Record) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "a", encoding="utf-8", errors="replace") as file:
            file.write(job_summary(report))


def job_summary(report: Record) -> str:
    results = text.worst_first(report)
    rows = [text.COLUMNS, *map(text.row, results)]
    table = [f"| {' | '.join(map(_markdown, row))} |" for row in rows]
    table.insert(1, "|---|---|---|--:|--:|--:|--:|")
    notes = [f"{result['model']}[{result['variant']}]: {line}" for result in results for line in _explanations(result)]
    bullets = [f"- {_markdown(line)}" for line in (*notes, *report["reasons"], *text.left_out(report))]
    blocks = [[f"## torchqual: {report['verdict']}"], list(map(_markdown, text.speaks_for(report))), table, bullets]
    return "".join("\n".join(block) + "\n\n" for block in blocks if block)


def annotations(report: Record) -> list[str]:
    lines = [f"::error title=torchqual::{_data(reason)}" for reason in report["reasons"]]
    for result in text.worst_first(report):
        label = text.verdict_label(result)
        if label != "qualified":
            level = "error" if label in ("failed", "incomplete") else "notice"
            file, title = result["id"].partition("::")[0], f"{result['model']}[{result['variant']}]: {label}"
            lines.append(f"::{level} file={_property(file)},title={_property(title)}::{_data(result['reason'] or '')}")
    return lines


def _explanations(result: Record) -> list[str]:
    causes = text.causes(result)
    changes = [change["text"] for change in result.get("changes", []) if f"baseline: {change['text']}" not in causes]
    return [line[:500] for line in (result["known_failure"], *causes, *changes) if line]


def _markdown(words: str) -> str:
    """Character references stay text wherever they stand, in a table cell too."""
    return re.sub(r"[\\`*_\[\]<>|&~#@$!:]", lambda found: f"&#{ord(found[0])};", printable(words))


def _data(words: str) -> str:
    return words.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(words: str) -> str:
    return _data(words).replace(":", "%3A").replace(",", "%2C")
