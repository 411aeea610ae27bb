"""Times the matting package against eager again and again: does each speed-up fall in the others' intervals?"""

import argparse
import importlib
import itertools

from torchqual.declare.subject import Subject
from torchqual.plugin.environment import resolve_device
from torchqual.trial.candidate import Candidate
from torchqual.trial.timing import latency_of, time_sides

# By name, since a type checker knows this file as a top-level module.
Matting = importlib.import_module("qualification.test_matting").Matting

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--repeats", type=int, default=8)
    args = parser.parse_args()
    device = resolve_device(args.device)
    subject = Subject(Matting, device, {"size": "smoke" if device.type == "cpu" else "full", "clip": None})
    compiled = Candidate.build(subject.side(), Matting.variants["aoti"], subject.example(), watched=False).side
    found = []
    for _ in range(args.repeats):
        timed = time_sides({"eager": subject.side(), "compiled": compiled}, compiled.calls())
        found.append(latency := latency_of(timed["eager"], timed["compiled"], cold_s=0, interleaved=True))
        rounds = f"{len(latency.eager.samples_s)} rounds and {latency.eager.disturbed} disturbed"
        print(f"{latency.speedup:.3f}× ({latency.span[0]:.3f} to {latency.span[1]:.3f}), from {rounds}", flush=True)
    inside = [one.span[0] <= other.speedup <= one.span[1] for one, other in itertools.permutations(found, 2)]
    print(f"a repeat falls in the interval in {sum(inside)} of {len(inside)} pairs")
