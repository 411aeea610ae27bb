"""Plants nine kinds of fault in the kernels of pretrained bf16 models, and prints the table of docs/figures.md.

Exits 1 on a false alarm, or if under 90% of the faults are caught and put on the right module.
"""

import argparse
import gc
import itertools
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from benchmarks.gate.pretrained import MODELS, Family, pretrained, tokens
from benchmarks.gate.scoring import RememberedNoise
from fixtures.kernel_faults import FAULTS, Planted
from torchqual import inductor
from torchqual._util.devices import frozen_heap
from torchqual.declare.subject import Subject
from torchqual.findings import Kind
from torchqual.plugin.environment import resolve_device
from torchqual.record.reference import record_reference
from torchqual.trial.setup import Setup
from torchqual.trial.trial import run_trial

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = MODELS | {
    SMOL: Family("transformers.AutoModelForCausalLM", tokens, lambda model, x: model(x, use_cache=False).logits)
}
BLOCKS = {
    "distilbert/distilgpt2": ("h.0", "h.3", "h.5"),
    "facebook/dinov2-small": ("layer.0", "layer.6", "layer.11"),
    SMOL: ("layers.0", "layers.15", "layers.29"),
}
"""The first, the middle and the last."""
TARGET = 0.9


@dataclass
class Outcome:
    model: str
    block: str
    fault: str
    by_output: bool
    by_kernel: bool
    located: bool
    """Whether the first module that is named is the very one that was spoilt."""
    said: str


def outcomes(name: str, device: torch.device, only: str) -> list[Outcome]:
    subject = Subject(pretrained(name, torch.bfloat16, FAMILIES), device)
    reference, found = record_reference(subject), []
    reference.eager.repeats.clear()  # a planted fault is in every call, and 16-bit products are slow on some CPUs
    noise = RememberedNoise(reference.settled(subject), inductor().step)
    for block, fault in [("", "none"), *itertools.product(BLOCKS[name], FAULTS)]:
        if only not in f"{name} {block} {fault}":
            continue
        planted = Planted(FAULTS[fault], block) if block else None
        setup = Setup.here(subject, inductor(options=planted and planted.options), reference)
        setup.eager = noise
        with frozen_heap():
            trial = run_trial(setup)
        if error := trial.started.recording.error:
            raise RuntimeError(f"{name} {block} {fault}: {error.text}")
        failures, wrong = trial.judgement.failures, trial.inspector.wrong
        found.append(
            Outcome(
                name,
                block,
                fault,
                by_output=any(each.kind is not Kind.KERNEL for each in failures),
                by_kernel=bool(wrong),
                located=bool(planted and wrong and wrong[0].modules[:1] == planted.modules),
                said=next((each.text for each in failures if each.kind is Kind.KERNEL), ""),
            )
        )
        print(json.dumps(asdict(found[-1])), file=sys.stderr, flush=True)
        del trial
        gc.collect()
    return found


def row(label: str, planted: list[Outcome]) -> str:
    counts = (sum(getattr(each, field) for each in planted) for field in ("by_output", "by_kernel", "located"))
    return f"| {label} | {len(planted)} | {' | '.join(map(str, counts))} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="cases whose model, block and fault have this text")
    parser.add_argument("--device")
    parser.add_argument("--log", type=Path, help="a JSON line for each case")
    args = parser.parse_args()
    found = [each for name in BLOCKS for each in outcomes(name, resolve_device(args.device), args.only)]
    if args.log:
        args.log.write_text("".join(f"{json.dumps(asdict(each))}\n" for each in found))
    planted = [each for each in found if each.block]
    print(
        "| Fault | Planted | Caught in the output | Caught in a kernel | On the right module |\n|---|--:|--:|--:|--:|"
    )
    print(*(row(fault, [each for each in planted if each.fault == fault]) for fault in FAULTS), sep="\n")
    print(row("All", planted))
    alarms = sum(each.by_output or each.by_kernel for each in found if not each.block)
    print(f"False alarms: {alarms} in {len(found) - len(planted)}")
    return int(bool(alarms) or sum(each.located for each in planted) < TARGET * len(planted))


if __name__ == "__main__":
    sys.exit(main())
