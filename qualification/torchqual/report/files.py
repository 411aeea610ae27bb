"""Reading and writing JSON and reports. A file is replaced whole or not at all."""

import json
import math
import sys
import uuid
from pathlib import Path
from typing import Any

from torchqual._util.errors import ReportError

FORMAT = 1
MOST_BYTES = 2**28
RECORD = "qualification.json"
PAGE = "qualification.html"


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, data: Any) -> None:
    write_text(path, json.dumps(_finite(data), indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_report(folder: Path, report: dict[str, Any]) -> None:
    from torchqual.report.html import render

    page = folder / PAGE
    page.unlink(missing_ok=True)  # so that an earlier run's page never sits beside this run's JSON
    write_json(folder / RECORD, report)
    write_text(page, render(report))


def read_report(path: Path) -> dict[str, Any]:
    """A report's JSON, or the folder that holds it."""
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match

    path = path / RECORD if path.is_dir() else path
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ReportError(f"{path} is larger than {MOST_BYTES // 2**20} MiB, so it is not a torchqual report")
        report = read_json(path)
    except FileNotFoundError:
        raise ReportError(f"{path} does not exist") from None
    except ReportError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise ReportError(f"{path} is not readable JSON; is it truncated? {error}") from None
    if not isinstance(report, dict) or type(report.get("format")) is not int or "results" not in report:
        raise ReportError(f"{path} is not a torchqual report: it needs a whole number as `format`, and `results`")
    if report["format"] > FORMAT:
        raise ReportError(
            f"{path} has format {report['format']}, newer than this torchqual's {FORMAT}; upgrade torchqual"
        )
    schema = read_json(Path(__file__).with_name("schema.json"))
    if fault := best_match(Draft202012Validator(schema).iter_errors(report)):
        raise ReportError(f"{path} is not a whole torchqual report: at {fault.json_path}, {fault.message[:200]}")
    if any(result["run"] >= len(report["runs"]) for result in report["results"]):
        raise ReportError(f"{path} is not a whole torchqual report: a result names a run that is not there")
    return report


def _finite(data: Any) -> Any:
    """JSON has no NaN or infinity. Both become the largest float, which is over every limit."""
    if isinstance(data, float) and not math.isfinite(data):
        return -sys.float_info.max if data < 0 else sys.float_info.max
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    return [_finite(value) for value in data] if isinstance(data, list | tuple) else data
