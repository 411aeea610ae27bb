"""The form of the outputs."""

from collections.abc import Iterator

from torchqual.findings import CheckId, Kind, Phase, Remark, check
from torchqual.judge.sides import Sides, finding_in


@check(CheckId.STRUCTURE, Phase.BUILD)
def structure(sides: Sides) -> Iterator[Remark]:
    """The outputs have eager's tree, shapes, dtypes and devices."""
    yield from sides.output_findings(CheckId.STRUCTURE, (Kind.STRUCTURE, Kind.SHAPE, Kind.DTYPE))
    for ours, theirs in sides.pairs():
        for path, device in theirs.devices.items():
            if ours.devices.get(path, device) != device:
                text = f"on {ours.devices[path]}, but eager gives {device}"
                yield finding_in(ours, CheckId.STRUCTURE, Kind.DEVICE, path, text)
