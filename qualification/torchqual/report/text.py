"""Figures as words, and the summary rows that every view shares."""

from typing import Any

from torchqual.report.record import IGNORED, is_excused

Record = dict[str, Any]
NONE = "–"
COLUMNS = ("model", "variant", "verdict", "margin", "speed-up", "cold start", "warm start")
CORE = ("compiled_code_ran", "structure", "finite", "error", "side_effects", "gradients", "lossy_budget")
ORDER = {"failed": 0, "incomplete": 1, "known failure": 2, "qualified": 3, "skipped": 4}


def number(value: float | None) -> str:
    return NONE if value is None else "∞" if abs(value) > 1e307 else f"{value:.3g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NONE
    if seconds >= 100:
        return f"{seconds:.0f} s"
    scale, unit = next(
        ((scale, unit) for scale, unit in ((1, "s"), (1e-3, "ms")) if seconds >= scale * 0.9995), (1e-6, "µs")
    )
    return f"{seconds / scale:.3g} {unit}"


def size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def margin(left: float | None) -> str:
    """The share of the nearest limit that is unused."""
    if left is None or left >= 0:
        return NONE if left is None else f"{left:.0%}"
    return "over" if left < -1e6 else f"{1 - left:,.{2 if left > -9 else 0}f}× limit"


def shown_margin(result: Record) -> float | None:
    """Room under the error limits means nothing where another check stops the variant."""
    left = result["margin"]
    return left if result["verdict"] == "qualified" or (left is not None and left < 0) else None


def causes(result: Record) -> list[str]:
    """The first message of each check that failed or proved nothing, or else the verdict's reason."""
    found = [c["messages"][0] for c in result["checks"] if c["status"] in ("failed", "incomplete") and c["messages"]]
    return list(dict.fromkeys(filter(None, [result["reason"], *found])))


def verdict_label(result: Record) -> str:
    return "known failure" if is_excused(result) else result["verdict"]


def headline(report: Record) -> str:
    if report["verdict"] != "qualified":
        return "✗ Failed: do not ship" if report["verdict"] == "failed" else "? Incomplete: not proved"
    ran = [result for result in report["results"] if result["verdict"] == "qualified"]
    if any(check["name"] in CORE and check["status"] != "held" for result in ran for check in result["checks"]):
        return "✓ Qualified on the selected checks only"
    return "✓ Qualified: may ship" + (", but for the known failures" if any(map(is_excused, report["results"])) else "")


def worst_first(report: Record) -> list[Record]:
    return sorted(report["results"], key=lambda result: ORDER[verdict_label(result)])


def row(result: Record) -> list[str]:
    startup, latency = result.get("startup", {}), result.get("latency")
    return [
        result["model"],
        result["variant"],
        verdict_label(result),
        margin(shown_margin(result)),
        f"{latency['speedup']:.2f}×" if latency else NONE,
        duration(startup.get("cold_s")),
        duration(startup.get("warm_s")),
    ]


def speaks_for(report: Record) -> list[str]:
    """One line for each kind of machine in the report."""
    lines = []
    for run in report["runs"]:
        facts, on_cpu = run["environment"], run["device"] == "cpu"
        if facts:
            versions = [
                f"{name} {facts[key]}"
                for name, key in (("torch", "torch"), ("Triton", "triton"), ("driver", "driver"))
                if facts.get(key)
            ]
            device = f"{'CPU only' if on_cpu else run['device']}: {facts.get('device_name')}"
            lines.append(", ".join([device, *versions]) + (". It says nothing about a GPU." if on_cpu else ""))
    return list(dict.fromkeys(lines))


def left_out(report: Record) -> list[str]:
    """What was deselected or could not be measured."""
    lines = []
    checks = [check for result in report["results"] if result["verdict"] != "skipped" for check in result["checks"]]
    for status in ("deselected", "skipped", "not measured"):
        names = dict.fromkeys(check["name"] for check in checks if check["status"] == status)
        lines += [f"checks {status}: {', '.join(names)}"] * bool(names)
    for result in report["results"]:
        lines += [f"{result['model']}[{result['variant']}]: {n}" for n in result["notes"] if n.startswith(IGNORED)]
    shards = [f"{run['shard'][0]}/{run['shard'][1]}" for run in report["runs"] if run["shard"]]
    lines += [f"shards run: {', '.join(shards)}"] * bool(shards)
    return lines + [
        f"variants deselected: {', '.join(each.split('::', 1)[-1] for each in report['deselected'])}"
    ] * bool(report["deselected"])
