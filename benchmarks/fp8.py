"""An FP8 package against a bf16 one, for two blocks of Wan's transformer: their time, and where it goes."""

import argparse
import re
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.export import Dim

from fixtures import video_transformer as wan
from torchqual import aoti, fp8
from torchqual.declare.declaration import Declaration
from torchqual.declare.subject import Subject
from torchqual.explain.profile import profile_side
from torchqual.trial.candidate import Candidate
from torchqual.trial.timing import time_sides

WIDTHS = {"1.3B": {}, "14B": {"num_attention_heads": 40, "ffn_dim": 13824}}
FRAMES = (wan.LEAST_FRAMES, wan.MIDDLE_FRAMES, wan.MOST_FRAMES)
KINDS = {"attention": "sdpa|flash|fmha", "matmul": "gemm|nvjet|cutlass|triton_tem"}
PACKAGE = aoti(({2: Dim("frames", min=wan.LEAST_FRAMES, max=wan.MOST_FRAMES)}, None, None))


class Step(Declaration):
    """One call of the transformer at 480×832."""

    def model(self, device: torch.device) -> Any:
        full = wan.SCALES["full"]
        with patch.dict(wan.SCALES, full=replace(full, architecture=full.architecture | WIDTHS[self.options["width"]])):
            return wan.load_transformer({"size": "full"}, device)

    def inputs(self, device: torch.device) -> list[Any]:
        prompt, time = wan.prompts(512, 4096)[0].to(device, wan.DTYPE), torch.tensor([700.0], device=device)
        return [(torch.randn(1, 16, frames, 60, 104, device=device).to(wan.DTYPE), time, prompt) for frames in FRAMES]


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in KINDS.items() if re.search(pattern, kernel, re.IGNORECASE)), "other")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("width", choices=list(WIDTHS), help="that of the published model of this size")
    parser.add_argument("--build", choices=("bf16", "fp8"), help="only put this package into the cache")
    parser.add_argument("--kernels", action="store_true", help="list them")
    args = parser.parse_args()
    subject = Subject(Step, torch.device("cuda"), {"width": args.width})
    sides = {
        name: Candidate.build(subject.side(), variant, subject.example(), watched=False).side
        for name, variant in (("bf16", PACKAGE), ("fp8", fp8(PACKAGE)))
        if args.build in (None, name)
    }
    for frames, call in () if args.build else zip(FRAMES, subject.side().calls(), strict=True):
        bf16, narrow = (each.median_s for each in time_sides(sides, [call]).values())
        print(f"{frames * 30 * 52:,} tokens: bf16 {bf16 * 1e3:.1f} ms, FP8 {narrow * 1e3:.1f} ms, {bf16 / narrow:.2f}×")
        for name, side in sides.items():
            with tempfile.TemporaryDirectory() as folder:
                profile, spent = profile_side(name, side, [call], Path(folder)), Counter[str]()
            for kernel in profile.kernels:
                spent[kind_of(kernel.name)] += round(kernel.seconds * 1e6)
            spent["other"] += round(profile.total_s * 1e6) - spent.total()
            print(f"  {name}: " + ", ".join(f"{kind} {time / 1e3:.1f} ms" for kind, time in sorted(spent.items())))
            for kernel in profile.kernels if args.kernels else ():
                print(f"    {kernel.seconds * 1e3:6.2f} ms in {kernel.launches:g} of {kernel.name[:150]}")


if __name__ == "__main__":
    main()
