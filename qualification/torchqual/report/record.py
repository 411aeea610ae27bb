"""The record of a run: results from checks, verdicts from results, and one record from several."""

import json
from pathlib import Path
from typing import Any

from torchqual.report.files import FORMAT, read_json

FAILURES = "qualification-failures"
IGNORED = "a check that was left out would not have held"
PHASES = ("build", "warm", "folder", "artifacts", "diagnose", "baseline")
Record = dict[str, Any]


def is_selected(entry: Record) -> bool:
    return any(check["status"] != "deselected" and not check["shared"] for check in entry["checks"])


def gather(entry: Record, folder: Path) -> Record:
    """A variant's result: its plan entry with its checks as they stand, and what its children measured."""
    result = {key: value for key, value in entry.items() if key != "slug"}
    notes: list[str] = []
    left_out = {check["name"] for check in entry["checks"] if check["status"] in ("deselected", "skipped")}
    for path in (folder / f"{phase}.json" for phase in PHASES):
        if path.exists():
            outcome = read_json(path)
            result |= outcome["record"]
            notes += outcome["notes"]
            ignored = [each for each in outcome.get("findings", ()) if each["check"] in left_out]
            notes += [f"{IGNORED}: {each['message']}" for each in ignored[:1]]
            if outcome.get("left_files"):
                result["failure_folder"] = f"{FAILURES}/{entry['slug']}"
    verdict, reason = verdict_of(entry["checks"])
    used = [output["used"] for output in result.get("outputs", []) + result.get("lossy", []) if output["limits"]]
    margin = 1 - max(used) if used else None
    return result | {"verdict": verdict, "reason": reason, "margin": margin, "notes": list(dict.fromkeys(notes))}


def verdict_of(checks: list[Record]) -> tuple[str, str | None]:
    own = [check for check in checks if not check["shared"]]
    for verdict, statuses in (("failed", ["failed"]), ("incomplete", ["incomplete"]), ("incomplete", ["not run"])):
        if found := [check for check in checks if check["status"] in statuses]:
            return verdict, next(iter(found[0]["messages"]), f"the check {found[0]['name']} did not run")
    if any(check["status"] == "held" for check in own):
        return "qualified", None
    if skipped := [check for check in own if check["status"] == "skipped"]:
        return "skipped", skipped[0]["messages"][0]
    return "incomplete", "no check ran"


def is_excused(result: Record) -> bool:
    """A declared known failure, which still fails, and has not regressed."""
    blamed = [
        c
        for c in result["checks"]
        if c["status"] == "failed" and (c["name"] in ("known_failure", "baseline") or c["shared"])
    ]
    return bool(result["known_failure"]) and result["verdict"] == "failed" and not blamed


def assemble(runs: list[Record], results: list[Record], *, merged: bool = False) -> Record:
    problems = [problem for run in runs for problem in run["problems"]] + (_missing_shards(runs) if merged else [])
    regressions = [regression for run in runs for regression in run["regressions"]]
    verdicts = {result["verdict"] for result in results if not is_excused(result)}
    if not problems and verdicts <= {"skipped"}:
        problems.append("no variant was qualified, so nothing was proved")
    failed, unproved = "failed" in verdicts or regressions, "incomplete" in verdicts or problems
    present = {result["id"] for result in results}
    return {
        "format": FORMAT,
        "verdict": "failed" if failed else "incomplete" if unproved else "qualified",
        "device": next((run["device"] for run in runs if run["device"] != "cpu"), "cpu"),
        "reasons": list(dict.fromkeys(regressions + problems)),
        "deselected": sorted({each for run in runs for each in run["collected"]} - present),
        "runs": runs,
        "results": results,
    }


def merge(reports: list[Record]) -> Record:
    """Every result is kept, so a later pass never hides an earlier failure. A run given twice counts once."""
    runs: list[Record] = []
    results: list[Record] = []
    for report in reports:
        for index, run in enumerate(report["runs"]):
            if all(run["id"] != known["id"] for known in runs):
                results += [result | {"run": len(runs)} for result in report["results"] if result["run"] == index]
                runs.append(run)
    return assemble(runs, results, merged=True)


def _missing_shards(runs: list[Record]) -> list[str]:
    """Shards belong together if they split the same variants alike, with one commit, options and kind of device."""
    groups: dict[tuple[int, str, str], set[int]] = {}
    for run in runs:
        if run["shard"]:
            index, count = run["shard"]
            alike = [sorted(run["collected"]), run["environment"].get("commit"), run["options"] | {"device": None}]
            key = count, run["device"].split(":")[0], json.dumps(alike, sort_keys=True)
            groups.setdefault(key, set()).add(index)
    hint = "; shards with other variants, options or commits do not count" if len(groups) > 1 else ""
    return [
        f"shard {index}/{count} on {device} is missing{hint}"
        for (count, device, _), seen in groups.items()
        for index in range(1, min(count, 1000) + 1)
        if index not in seen
    ]


def junit_properties(entry: Record, check: Record, folder: Path) -> list[tuple[str, Any]]:
    """The check's status; and on the last of a variant's tests to end, its verdict and key figures."""
    properties = {"model": entry["model"], "variant": entry["variant"], "status": check["status"]}
    if all(each["status"] != "not run" or each["messages"] for each in entry["checks"] if not each["shared"]):
        result = gather(entry, folder)
        figures = {"margin": result["margin"], "speedup": result.get("latency", {}).get("speedup")}
        figures |= {name: result.get("startup", {}).get(name) for name in ("cold_s", "warm_s", "warm_retuned")}
        properties |= {"verdict": result["verdict"], **{k: v for k, v in figures.items() if v is not None}}
    return [(f"torchqual.{name}", value) for name, value in properties.items()]
