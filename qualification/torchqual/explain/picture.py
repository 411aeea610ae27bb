"""Small plain data from which the report draws a variant's worst output."""

import base64
import math

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchqual.findings import CheckId
from torchqual.judge import Judgement, Measurement
from torchqual.record.recording import Recording
from torchqual.record.reference import Reference
from torchqual.report.measured import Image, Picture, Series, Steps

SIDE, POINTS, STEPS = 288, 200, 128


def picture(judgement: Judgement, candidate: Recording, reference: Reference) -> Picture | None:
    """Of the output nearest its limit; where all hold, an image is preferred."""
    measured = [each for each in judgement.measured if each.check is CheckId.ERROR and each.output.nearest]
    if not measured:
        return None
    chosen = max(measured, key=_rank)
    output, call = chosen.output, candidate.find(chosen.call, chosen.repeat)
    eager = call and reference.counterpart(reference.eager, call)
    assert call
    assert eager
    truth = None if output.noise is None else reference.counterpart(reference.golden, call)
    ours, theirs = _real(call.results[output.path]), _real(eager.results[output.path])
    worst = output.worst or (0,) * ours.ndim
    image = _image(ours, theirs, worst) if _is_image(output.shape) else None
    steps = _steps(ours, theirs, _real(truth.results[output.path]) if truth else None)
    by_call = [each for each in measured if each.output.path == output.path and not each.repeat]
    return Picture(
        call=chosen.call,
        path=output.path,
        worst=output.worst,
        against="golden" if truth else "eager",
        octaves={side: sorted(counts.items()) for side, counts in output.octaves.items()},
        steps=_by_call(by_call) if len(by_call) > 1 and not (steps and image) else steps,
        image=image,
        series=None if image else _series(ours, theirs, worst),
    )


def _rank(measurement: Measurement) -> tuple[bool, bool, float]:
    nearest = measurement.output.nearest
    assert nearest
    return not nearest.held, _is_image(measurement.output.shape), nearest.used


def _series(ours: Tensor, theirs: Tensor, worst: tuple[int, ...]) -> Series:
    first = max(0, min(worst[-1] - POINTS // 2, ours.shape[-1] - POINTS))
    compiled, eager = (_finite(side[worst[:-1]][first : first + POINTS]).tolist() for side in (ours, theirs))
    return Series(first=first, compiled=compiled, eager=eager)


def _by_call(measured: list[Measurement]) -> Steps:
    outputs = [each.output for each in measured]
    errors = [
        next((limit.measured for limit in each.limits if limit.statistic == "mean"), each.mean) for each in outputs
    ]
    noise = [each.noise for each in outputs if each.noise is not None]
    index = [each.call for each in measured]
    return Steps(label="call", index=index, candidate=errors, eager=noise if len(noise) == len(errors) else None)


def _real(tensor: Tensor) -> Tensor:
    return torch.atleast_1d(tensor.abs() if tensor.is_complex() else tensor)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.double().nan_to_num(0, 0, 0)


def _channels_trail(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 3 and shape[-1] in (1, 3) and min(shape[-3:-1]) >= 16


def _is_image(shape: tuple[int, ...]) -> bool:
    return _channels_trail(shape) or (len(shape) >= 3 and min(shape[-2:]) >= 16 and (len(shape) > 3 or shape[0] == 3))


def _image(ours: Tensor, theirs: Tensor, worst: tuple[int, ...]) -> Image:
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

    return Image(
        eager=shown(theirs),
        compiled=shown(ours),
        error=_encode(error / (float(error.max()) or 1), ".png"),
        error_max=float(error.max()),
        size=(height, width),
        mark=(worst[-2], worst[-1]),
    )


def _encode(image: Tensor, extension: str) -> str:
    pixels = (image.clamp(0, 1) * 255).round().byte().flip(0).permute(1, 2, 0).numpy()  # OpenCV wants BGR
    return base64.b64encode(cv2.imencode(extension, np.ascontiguousarray(pixels))[1].tobytes()).decode()


def _steps(ours: Tensor, theirs: Tensor, golden: Tensor | None) -> Steps | None:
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
    return Steps(
        label=label,
        index=list(index),
        candidate=errors(ours),
        eager=None if golden is None else errors(theirs),
    )
