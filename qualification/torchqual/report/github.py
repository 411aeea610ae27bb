"""The job summary and annotations for GitHub Actions."""

import os
import re

from torchqual.report import text
from torchqual.report.model import Report, Result, Verdict
from torchqual.report.terminal import printable
from torchqual.report.verdict import is_excused


def write_job_summary(report: Report) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "a", encoding="utf-8", errors="replace") as file:
            file.write(job_summary(report))


def job_summary(report: Report) -> str:
    report = text.presented(report)
    results = text.worst_first(report)
    rows = [text.COLUMNS, *map(text.row, results)]
    table = [f"| {' | '.join(map(_markdown, row))} |" for row in rows]
    table.insert(1, "|---|---|---|--:|--:|--:|--:|")
    notes = [f"{result.label}: {line}" for result in results for line in _explanations(result)]
    notes += [*text.caveat_lines(report), *text.cure_lines(report), *text.choice_lines(report)]
    notes += [*text.slowdown_lines(report), *report.reasons, *text.difference_lines(report), *text.left_out(report)]
    bullets = [f"- {_markdown(line)}" for line in notes]
    blocks = [[f"## torchqual: {text.overall(report)}"], list(map(_markdown, text.speaks_for(report))), table, bullets]
    return "".join("\n".join(block) + "\n\n" for block in blocks if block)


def annotations(report: Report) -> list[str]:
    lines = [f"::error title=torchqual::{_data(reason)}" for reason in report.reasons]
    for result in text.worst_first(text.presented(report)):
        label = text.verdict_label(result)
        if result.verdict is Verdict.QUALIFIED:
            level, message = "warning", "\n".join(map(text.with_cure, result.caveats))
        else:
            harmless = result.verdict is Verdict.SKIPPED or is_excused(result)
            level, message = "notice" if harmless else "error", result.reason or label
        if message:
            file, title = result.id.partition("::")[0], f"{result.label}: {label}{text.weakened(result)}"
            lines.append(f"::{level} file={_property(file)},title={_property(title)}::{_data(message)}")
    return lines


def _explanations(result: Result) -> list[str]:
    causes = text.causes(result)
    regressions = [change.text for change in result.changes or () if change.regression]
    # The first regression is among the causes already.
    changes = [*regressions[1:], *(change.text for change in result.changes or () if not change.regression)]
    return [line[:500] for line in (result.known_failure, *causes, *changes) if line]


def _markdown(words: str) -> str:
    """Character references stay text wherever they stand, in a table cell too."""
    return re.sub(r"[\\`*_\[\]<>|&~#@$!:]", lambda found: f"&#{ord(found[0])};", printable(words))


def _data(words: str) -> str:
    return words.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(words: str) -> str:
    return _data(words).replace(":", "%3A").replace(",", "%2C")
