"""What has changed since an earlier report, and which changes are regressions."""

import math
from collections.abc import Iterator
from typing import Any

from torchqual.report.text import number

Record = dict[str, Any]
Change = tuple[bool, str]

# The mean error, as a share of its limit, may grow by this factor and then this much.
CREEP, CREEP_SLACK = 1.2, 0.03
# Other inputs, weights or hardware draw other rounding errors.
CREEP_ELSEWHERE = 0.25
# Beyond the quartiles of both runs, since a machine's speed also drifts between runs.
DRIFT_GPU, DRIFT_CPU = 0.1, 0.25


def followed(baseline: Record, ids: list[str]) -> Record:
    """The baseline under today's `ids`: a class that moved to another file is still the same class."""
    earlier = {result["id"] for result in baseline["results"]}
    arrived = {each.partition("::")[2]: each for each in ids if each not in earlier}
    moved = {each: arrived.pop(each.partition("::")[2], each) for each in sorted(earlier - set(ids))}
    return baseline | {"results": [each | {"id": moved.get(each["id"], each["id"])} for each in baseline["results"]]}


def vanished(baseline: Record, ids: list[str], results: list[Record]) -> list[str]:
    """What the baseline had, and this run has lost or skips. What is only deselected is still there."""
    by_id, found = {result["id"]: result for result in results}, []
    for before in followed(baseline, ids)["results"]:
        now = by_id.get(before["id"])
        if before["id"] not in ids:
            found.append(f"{before['id']} has vanished")
        elif now and now["verdict"] == "skipped":
            found += [f"{now['id']} was qualified, and is now skipped: {now['reason']}"] * (
                before["verdict"] == "qualified"
            )
        elif now:
            held = {check["name"] for check in before["checks"] if check["status"] == "held"}
            found += [
                f"{now['id']}: the check {check['name']} held, and is now skipped"
                for check in now["checks"]
                if check["status"] == "skipped" and check["name"] in held
            ]
    return [f"baseline: {text}" for text in dict.fromkeys(found)]


def changes_of(result: Record, environment: Record, baseline: Record) -> list[Record]:
    """One variant against its namesake, from like hardware if the baseline has one."""

    def alike(other: Record) -> bool:
        theirs = baseline["runs"][other["run"]]
        keys = ["device_name", "cores"] if theirs["device"] == "cpu" else ["device_name"]
        return all(theirs["environment"].get(key) == environment.get(key) for key in keys)

    namesakes = [other for other in baseline["results"] if other["id"] == result["id"]]
    if not namesakes:
        return [{"regression": False, "text": "is new"}]
    before = max(reversed(namesakes), key=lambda other: (alike(other), other["verdict"] == "qualified"))
    on_cpu = baseline["runs"][before["run"]]["device"] == "cpu"
    changes = [
        *_checks(result, before),
        *_declarations(result, before),
        *_errors(result, before, alike(before)),
        *_graphs(result, before),
        *_speed(result, before, alike(before), DRIFT_CPU if on_cpu else DRIFT_GPU),
    ]
    return [{"regression": regression, "text": text} for regression, text in changes]


def diff(old: Record, new: Record) -> list[Change]:
    """Every change between two reports."""
    ids = [each for run in new["runs"] for each in run["collected"]]
    old = followed(old, ids)
    changes = [(True, text.removeprefix("baseline: ")) for text in vanished(old, ids, new["results"])]
    earlier = {result["id"]: result["verdict"] for result in old["results"]}
    for result in new["results"]:
        if (was := earlier.get(result["id"])) != result["verdict"] and result["verdict"] != "skipped":
            changes += [
                (result["verdict"] != "qualified", f"{result['id']}: is {result['verdict']}, was {was or 'absent'}")
            ]
        found = changes_of(result, new["runs"][result["run"]]["environment"], old) if was else []
        changes += [(change["regression"], f"{result['id']}: {change['text']}") for change in found]
    return changes + [(True, problem) for run in new["runs"] for problem in run["problems"]]


def _checks(now: Record, before: Record) -> Iterator[Change]:
    names = {check["name"] for check in now["checks"]}
    for check in before["checks"]:
        if check["name"] not in names and check["name"] not in ("baseline", "known_failure"):
            yield True, f"the check {check['name']} has vanished"
    if "output_paths" in now and (lost := sorted(set(before.get("output_paths", ())) - set(now["output_paths"]))):
        yield True, f"outputs have vanished: {', '.join(lost[:5])}"
    if "calls" in now and now["calls"] < before.get("calls", 0):
        yield True, f"inputs have vanished: {now['calls']} calls, was {before['calls']}"


def _declarations(now: Record, before: Record) -> Iterator[Change]:
    def strictness(result: Record) -> dict[str, tuple[float, Any]]:
        """For each declared limit, a number that is larger where it is looser, and the value itself."""
        declared = result["declared"]
        found = {
            "min_speedup": (-(declared["min_speedup"] or 0), declared["min_speedup"]),
            "max_warm_start_s": (declared["max_warm_start_s"] or math.inf, declared["max_warm_start_s"]),
            "reuses_outputs": (declared["reuses_outputs"], declared["reuses_outputs"]),
            "known_failure": (bool(result["known_failure"]), result["known_failure"]),
        }
        for group in ("bounds", "lossy_budget"):
            bounds = declared[group] or {}
            absent = math.inf if bounds or group == "bounds" else 0.0  # no lossy step is the strictest budget
            for name in ("mean", "p99", "max", "relative_rms"):
                found[f"{group}.{name}"] = (absent if bounds.get(name) is None else bounds[name], bounds.get(name))
            found[f"{group}.mismatches"] = (bounds.get("mismatches", 0.0),) * 2
            found[f"{group}.finite"] = (not bounds.get("finite", True), bounds.get("finite", True))
        return found

    earlier = strictness(before)
    for name, (looseness, value) in strictness(now).items():
        if looseness != earlier[name][0] and value != earlier[name][1]:
            looser = looseness > earlier[name][0]
            yield looser, f"{name} was {'loosened' if looser else 'tightened'} from {earlier[name][1]} to {value}"


def _errors(now: Record, before: Record, alike: bool) -> Iterator[Change]:
    def means(result: Record) -> dict[tuple[int, str], Record]:
        found: dict[tuple[int, str], Record] = {}
        for output in result.get("outputs", []):
            for limit in output["limits"]:
                if limit["statistic"] in ("mean", "mismatches") and limit["allowed"]:
                    found.setdefault((output["call"], output["path"]), limit)
        return found

    hashes = [
        key
        for key in ("weights", "inputs")
        if "provenance" in now and "provenance" in before and now["provenance"][key] != before["provenance"][key]
    ]
    yield from ((False, f"the {key} have changed") for key in hashes)
    earlier, slack = means(before), CREEP_SLACK if alike and not hashes else CREEP_ELSEWHERE
    crept = []
    for key, limit in means(now).items():
        if (old := earlier.get(key)) and old["basis"] == limit["basis"]:
            share, was = limit["measured"] / limit["allowed"], old["measured"] / old["allowed"]
            if share > CREEP * was + slack and limit["measured"] > old["measured"]:
                text = (
                    f"error has crept up in call {key[0]}, {key[1]}: {limit['statistic']} {number(limit['measured'])}"
                )
                crept.append(
                    (share - was, f"{text} ({share:.0%} of its limit), was {number(old['measured'])} ({was:.0%})")
                )
        elif old and old["basis"] == "rule":
            crept.append((0.0, f"the check was loosened: call {key[0]}, {key[1]} is no longer judged against golden"))
    yield from ((True, text) for _, text in sorted(crept, reverse=True)[:5])


def _graphs(now: Record, before: Record) -> Iterator[Change]:
    if "evidence" in now and "evidence" in before:
        for key, words in (("graph_breaks", "graph breaks"), ("recompiles", "recompiles")):
            count, was = now["evidence"][key], before["evidence"][key]
            if count != was:
                yield key == "graph_breaks" and count > was, f"{words}: {count}, was {was}"


def _speed(now: Record, before: Record, alike: bool, drift: float) -> Iterator[Change]:
    if "latency" not in now or "latency" not in before:
        return
    if not alike:
        yield False, "timings were not compared: the baseline is from other hardware"
        return
    ours, theirs = now["latency"], before["latency"]
    text = f"{ours['speedup']:.3g}×, was {theirs['speedup']:.3g}×"
    if ours["speedup_quartiles"][1] < (1 - drift) * theirs["speedup_quartiles"][0]:
        yield True, f"the speed-up has fallen by more than the noise: {text}"
    elif (1 - drift) * ours["speedup_quartiles"][0] > theirs["speedup_quartiles"][1]:
        yield False, f"the speed-up has risen: {text}"
