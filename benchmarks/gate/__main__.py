"""Prints the table of docs/figures.md. Exits 1 on a false alarm, a missed fault or a case that broke."""

import argparse
import gc
import importlib
import itertools
import json
import sys
import traceback
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.gate.discrete import TASKS, discrete
from benchmarks.gate.pretrained import MODELS, pretrained
from benchmarks.gate.programs import draw_programs
from benchmarks.gate.scoring import OTHERS, Score, score
from torchqual import Variant, aoti, inductor
from torchqual._util.devices import frozen_heap
from torchqual.declare.declaration import Declaration, check_declaration
from torchqual.declare.subject import Subject
from torchqual.plugin.environment import resolve_device

Case = tuple[str, type[Declaration], Variant]
SUITE = ("matting", "video_vae", "video_transformer", "regions", "decision", "generation")


@dataclass
class Record:
    group: str
    name: str
    score: Score | None
    error: str | None = None


def cases(group: str, args: argparse.Namespace) -> Iterator[Case]:
    if group == "programs":
        for program in draw_programs(args.programs, args.seed):
            yield str(program), program.declaration(), inductor()
    elif group == "pretrained":
        for name, dtype in itertools.product(MODELS, (torch.float32, torch.bfloat16)):
            kind = pretrained(name, dtype)
            yield f"{name} {dtype} compiled", kind, inductor()
            yield f"{name} {dtype} packaged", kind, aoti()
    elif group == "discrete":
        for name in TASKS:
            kind = discrete(name)
            yield f"{name} compiled", kind, inductor()
            yield f"{name} packaged", kind, aoti()
    else:
        for system in SUITE:
            for kind in vars(importlib.import_module(f"qualification.test_{system}")).values():
                if isinstance(kind, type) and issubclass(kind, Declaration):
                    for name in kind.variants or ():
                        yield f"{kind.__name__}[{name}]", kind, check_declaration(kind, name)


def table(records: list[Record]) -> Iterator[str]:
    gates = ["torchqual", *OTHERS]
    yield f"| Cases | Counted | {' | '.join(gates)} |\n|---|---|{'--:|' * len(gates)}"
    for group in dict.fromkeys(record.group for record in records):
        scored = [record.score.passed for record in records if record.group == group and record.score]
        correct = [each["correct"] for each in scored]
        faults = [verdicts for each in scored for name, verdicts in each.items() if name != "correct"]
        alarms = " | ".join(str(sum(not each[gate] for each in correct)) for gate in gates)
        missed = " | ".join(str(sum(each[gate] for each in faults)) for gate in gates)
        yield f"| {group} | false alarms in {len(correct)} | {alarms} |"
        yield f"| | faults missed of {len(faults)} | {missed} |"


def mistakes(record: Record) -> list[str]:
    if record.score is None:
        return [f"broke: {record.error}"]
    missed = [name for name, gates in record.score.passed.items() if name != "correct" and gates["torchqual"]]
    return [f"false alarm: {finding}" for finding in record.score.findings] + [f"missed: {name}" for name in missed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=("pretrained", "discrete", "programs", "systems"))
    parser.add_argument("--programs", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="cases whose names have this text; ^ marks the start")
    parser.add_argument("--no-faults", action="store_true", help="count only false alarms, which is much quicker")
    parser.add_argument("--device")
    parser.add_argument("--log", type=Path, help="a JSON line for each case")
    args = parser.parse_args()
    device = resolve_device(args.device)
    options: dict[str, Any] = {"size": "smoke" if device.type == "cpu" else "full", "clip": None, "checkpoints": {}}
    records = []
    for group in args.groups or ["pretrained", "discrete", "programs", *(["systems"] if device.type == "cuda" else [])]:
        for name, kind, variant in cases(group, args):
            if args.only not in f"^{name}" or (variant.needs and variant.needs.lacking(device)):
                continue
            try:
                with frozen_heap():
                    record = Record(
                        group, name, score(Subject(kind, device, options), variant, faults=not args.no_faults)
                    )
            except Exception as error:
                traceback.print_exc()
                record = Record(group, name, None, repr(error)[:300])
            gc.collect()
            records.append(record)
            print(f"{name}: {'; '.join(mistakes(record)) or 'right'}", file=sys.stderr, flush=True)
            if args.log:
                args.log.write_text("".join(f"{json.dumps(asdict(each))}\n" for each in records))
    if not records:
        parser.error(f"no case that can run on {device} has {args.only!r} in its name")
    print(*table(records), sep="\n")
    judged, total = map(sum, zip((0, 0), *(each.score.kernels for each in records if each.score), strict=True))
    print(f"Kernels judged: {judged} of {total}")
    print(f"Ties admitted: {sum(each.score.ties for each in records if each.score)}")
    return int(any(map(mistakes, records)))


if __name__ == "__main__":
    sys.exit(main())
