"""Finds out, with eager calls, which halves a VAE has and what shape its latents have."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torchqual._util.errors import WarmUpError
from torchqual._util.tree import tensors_in
from torchqual.declare.target import modules_of

LatentShape = tuple[int, int, int]
"""Channels, height and width."""
Probe = Callable[[int, int, int], object]
"""An eager call on zeros of these channels, height and width."""

PROBE_SIDE = 8


def lacks_encoder(vae: Any, encode: Callable[[], object]) -> bool:
    """Also where `encode` is still there, but the service has dropped the `encoder` to save memory."""
    if not callable(getattr(vae, "encode", None)):
        return True
    if getattr(vae, "encoder", None) is not None or getattr(vae, "decoder", None) is None:
        return False
    try:
        encode()
    except Exception as error:
        # What a deleted encoder, one set to None and a stub raise. Any other error is the warm-up's to report.
        return isinstance(error, AttributeError | TypeError | NotImplementedError)
    return False


def shape_from_encoding(encoded: Any) -> LatentShape:
    """`encoded` is a tensor or a distribution, bare or inside a tuple or an output class."""
    encoded = encoded[0] if isinstance(encoded, tuple | list) else getattr(encoded, "latent_dist", encoded)
    if not isinstance(encoded, Tensor):
        encoded = getattr(encoded, "mean", encoded)
    latent = _first_video(encoded)
    if latent is None:
        raise WarmUpError(f"encode returned a {type(encoded).__name__} with no 5-D latent; give latent_shape=")
    return latent.shape[1], latent.shape[3], latent.shape[4]


def shape_from_decoding(vae: Any, decode: Probe, size: tuple[int, int]) -> LatentShape:
    """The latent that decodes to `size`: it has the channels that some layer takes, and a small one shows the scale."""
    error = None
    for channels in _input_widths(vae):
        try:
            video = _first_video(decode(channels, PROBE_SIDE, PROBE_SIDE))
        except Exception as raised:
            error = error or raised
            continue
        if video is not None:
            return channels, _latent_side(size[0], video.shape[3]), _latent_side(size[1], video.shape[4])
    raise WarmUpError("no latent that was tried decodes to a 5-D video; give latent_shape=") from error


def _latent_side(pixels: int, probe_pixels: int) -> int:
    scale, rest = divmod(probe_pixels, PROBE_SIDE)
    if rest or not scale or pixels % scale:
        raise WarmUpError(
            f"a latent side of {PROBE_SIDE} decodes to {probe_pixels} pixels, so none is known to give {pixels}; "
            "change the size, or give latent_shape="
        )
    return pixels // scale


def _input_widths(vae: Any) -> list[int]:
    widths = set()
    for root in modules_of(vae).values():
        for layer in root.modules():
            if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d):
                widths.add(layer.in_channels)
            elif isinstance(layer, nn.Linear):
                widths.add(layer.in_features)
    # One channel goes last, since it would broadcast against a latent's statistics and pass for right.
    return sorted(widths, key=lambda width: (width == 1, width))


def _first_video(output: object) -> Tensor | None:
    return next((tensor for tensor in tensors_in(output).values() if tensor.dim() == 5), None)
