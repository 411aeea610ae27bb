"""A report as JSON, and back. `python -m torchqual.report.serialise` prints the schema."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import msgspec

from torchqual._util.errors import ReportError
from torchqual._util.report_files import RECORD
from torchqual.report.model import FORMAT, Report

MOST_BYTES = 2**28


class _Header(msgspec.Struct):
    format: int
    results: list[Any]


def to_json(report: Report) -> str:
    return json.dumps(_finite(msgspec.to_builtins(report)), indent=1, allow_nan=False) + "\n"


def read_report(path: Path) -> Report:
    """A report's JSON, or the folder that holds it."""
    path = path / RECORD if path.is_dir() else path
    data = _read_json(path)
    try:
        found = msgspec.convert(data, _Header).format
    except msgspec.ValidationError:
        raise ReportError(
            f"{path} is not a torchqual report: it needs a whole number as `format`, and `results`"
        ) from None
    if found > FORMAT:
        raise ReportError(f"{path} has format {found}, newer than this torchqual's {FORMAT}; upgrade torchqual")
    try:
        report = msgspec.convert(data, Report)
    except msgspec.ValidationError as error:
        raise ReportError(f"{path} is not a whole torchqual report: {str(error)[:300]}") from None
    if any(result.run >= len(report.runs) for result in report.results):
        raise ReportError(f"{path} is not a whole torchqual report: a result names a run that is not there")
    return report


def schema() -> str:
    document = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Report)}
    return json.dumps(document, indent=1) + "\n"


def _read_json(path: Path) -> Any:
    if not path.exists():
        raise ReportError(f"{path} does not exist")
    if path.suffix == ".html":
        raise ReportError(f"{path} is a page; give the JSON beside it, or their folder")
    if path.stat().st_size > MOST_BYTES:
        raise ReportError(f"{path} is larger than {MOST_BYTES // 2**20} MiB, so it is not a torchqual report")
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ReportError(f"{path} is not readable JSON; is it truncated? {error}") from None


def _finite(data: Any) -> Any:
    """JSON has no NaN or infinity. Both become the largest float, which is over every limit."""
    if isinstance(data, float) and not math.isfinite(data):
        return -sys.float_info.max if data < 0 else sys.float_info.max
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    return [_finite(value) for value in data] if isinstance(data, list | tuple) else data


if __name__ == "__main__":
    sys.stdout.write(schema())
