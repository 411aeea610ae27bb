"""Small plain data from which the report draws a variant's worst output."""

import base64
import math
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchqual.judge.judge import Judgement
from torchqual.record.observe import Recording
from torchqual.record.reference import Reference

SIDE, POINTS, STEPS = 288, 200, 128


def picture(judgement: Judgement, candidate: Recording, reference: Reference) -> dict[str, Any] | None:
    """Of the output nearest its limit; where all hold, an image is preferred."""
    outputs = [(call, output) for check, call, output in judgement.measured if check == "error" and output.nearest]
    if not outputs:
        return None

    def rank(entry: Any) -> tuple[bool, bool, float]:
        return not entry[1].nearest.held, _is_image(entry[1].shape), entry[1].nearest.used

    call, output = max(outputs, key=rank)
    ours, theirs = (_real(side.calls[call - 1].outputs[output.path]) for side in (candidate, reference.eager))
    golden = (
        reference.golden.calls[call - 1].outputs.get(output.path)
        if reference.golden and output.noise is not None
        else None
    )
    worst = output.worst or (0,) * ours.ndim
    result: dict[str, Any] = {
        "call": call,
        "path": output.path,
        "worst": list(output.worst),
        "against": "eager" if golden is None else "golden",
    }
    result["octaves"] = {side: sorted(counts.items()) for side, counts in output.octaves.items()}
    if _is_image(output.shape):
        result["image"] = _image(ours, theirs, worst)
    else:
        first = max(0, min(worst[-1] - POINTS // 2, ours.shape[-1] - POINTS))
        lines = {
            name: _finite(side[worst[:-1]][first : first + POINTS]).tolist()
            for name, side in (("compiled", ours), ("eager", theirs))
        }
        result["series"] = {"first": first, **lines}
    steps = _steps(ours, theirs, None if golden is None else _real(golden))
    by_call = [(number, each) for number, each in outputs if each.path == output.path]
    if len(by_call) > 1 and not (steps and "image" in result):
        errors = [
            next((limit.measured for limit in each.limits if limit.statistic == "mean"), each.mean)
            for _, each in by_call
        ]
        noise = [each.noise for _, each in by_call]
        steps = {
            "label": "call",
            "index": [number for number, _ in by_call],
            "candidate": errors,
            "eager": None if None in noise else noise,
        }
    return result | {"steps": steps}


def _real(tensor: Tensor) -> Tensor:
    return torch.atleast_1d(tensor.abs() if tensor.is_complex() else tensor)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.double().nan_to_num(0, 0, 0)


def _channels_trail(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 3 and shape[-1] in (1, 3) and min(shape[-3:-1]) >= 16


def _is_image(shape: tuple[int, ...]) -> bool:
    return _channels_trail(shape) or (len(shape) >= 3 and min(shape[-2:]) >= 16 and (len(shape) > 3 or shape[0] == 3))


def _image(ours: Tensor, theirs: Tensor, worst: tuple[int, ...]) -> dict[str, Any]:
    if _channels_trail(tuple(ours.shape)):
        ours, theirs, worst = ours.movedim(-1, -3), theirs.movedim(-1, -3), (*worst[:-3], worst[-1], *worst[-3:-1])
    colour = next(
        (axis for axis in (1, 2, 0) if axis < ours.ndim - 2 and ours.shape[axis] == 3 and (axis or ours.ndim == 3)),
        None,
    )
    frame = tuple(slice(None) if axis == colour else at for axis, at in enumerate(worst[:-2]))
    ours, theirs = (_finite(side[frame]).reshape(-1, *side.shape[-2:]) for side in (ours, theirs))
    height, width = ours.shape[-2:]
    step = math.ceil(max(height, width) / SIDE)
    kernel = (min(step, height), min(step, width))
    low, high = float(theirs.min()), float(theirs.max())
    # Pooled by the maximum, so that one wrong pixel stays visible.
    error = F.max_pool2d((ours - theirs).abs().amax(0, keepdim=True), kernel, ceil_mode=True)

    def shown(side: Tensor) -> str:
        return _encode((F.avg_pool2d(side, kernel, ceil_mode=True) - low) / (high - low or 1), ".jpg")

    return {
        "eager": shown(theirs),
        "compiled": shown(ours),
        "error": _encode(error / (float(error.max()) or 1), ".png"),
        "error_max": float(error.max()),
        "size": [height, width],
        "mark": list(worst[-2:]),
    }


def _encode(image: Tensor, extension: str) -> str:
    pixels = (image.clamp(0, 1) * 255).round().byte().flip(0).permute(1, 2, 0).numpy()  # OpenCV wants BGR
    return base64.b64encode(cv2.imencode(extension, np.ascontiguousarray(pixels))[1].tobytes()).decode()


def _steps(ours: Tensor, theirs: Tensor, golden: Tensor | None) -> dict[str, Any] | None:
    """Mean error along the frame axis of a video, or else the first axis that has a length."""
    video = (
        ours.ndim == 5 and ours.shape[2] > 1 and ours.shape[2] != ours.shape[1] and ours.shape[1] in (1, 3, 4, 16, 32)
    )
    axis = 2 if video else next((axis for axis in range(ours.ndim - 1) if ours.shape[axis] > 1), None)
    if axis is None:
        return None
    index = range(0, ours.shape[axis], math.ceil(ours.shape[axis] / STEPS))
    truth = theirs if golden is None else golden

    def errors(side: Tensor) -> list[float]:
        return [float((_finite(side.select(axis, at)) - _finite(truth.select(axis, at))).abs().mean()) for at in index]

    label = "frame" if video else f"index on axis {axis}"
    return {
        "label": label,
        "index": list(index),
        "candidate": errors(ours),
        "eager": None if golden is None else errors(theirs),
    }
