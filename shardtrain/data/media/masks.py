"""Masks as weights from 0 to 1, however they were saved."""

import numpy as np
from PIL import Image

from shardtrain.data.media.images import channels_first, opened, shown, upright
from shardtrain.data.samples import BadPicture

# A pixel is coloured if its channels are this far apart, which JPEG's noise on grey is not.
_LEAST_COLOUR = 48
# The cosine between two pixels of one colour, and the share of bright pixels that may be of another.
_SAME_COLOUR, _STRAY_SHARE = 0.9, 0.02
_FAINTEST, _OPAQUE = 0.05, 250


def decode_mask(source: bytes, *, strict: bool = False) -> Image.Image:
    """Return the weights as an upright image. With `strict`, refuse a mask whose meaning is in doubt.

    If any of it is transparent, its alpha channel is the mask, since on white a white stroke would vanish.
    """
    with opened(source) as image:
        image.load()
        if image.mode.startswith("I") or image.mode == "F":
            values = np.asarray(upright(image, image), dtype=np.float32)
            scaled = values / _full_weight(float(values.min()), float(values.max()))
            weights = Image.fromarray(scaled)
            return _checked(weights, scaled.max()) if strict else weights
        layers = np.asarray(image.convert("RGBA")) if image.has_transparency_data else None
        is_cut_out = layers is not None and layers[..., 3].min() < _OPAQUE
        # numpy is many times slower to reduce a short last axis.
        pixels = channels_first(shown(image, "alpha" if is_cut_out else "colours"))
    if strict and is_cut_out and layers is not None and _is_black_and_white(layers[layers[..., 3] >= _OPAQUE][:, :3]):
        raise BadPicture("is black and white, and partly transparent, so either may be the mask: save only one")
    brightness, colour = pixels.max(axis=0), np.ptp(pixels, axis=0)
    if colour.max() >= min(_LEAST_COLOUR, max(1, 0.9 * brightness.max())):
        if strict:
            _require_one_colour(pixels.transpose(1, 2, 0), brightness, colour)
        # A single colour is a label, however dark.
        full = np.median(brightness[colour > colour.max() / 2])
    else:
        full = _full_weight(0, float(brightness.max()))
        brightness = ((pixels.sum(axis=0, dtype=np.uint16) + 1) // 3).astype(np.uint8)
    levels = (np.arange(256) * (255 / full)).clip(max=255).round().astype(np.uint8).take(brightness)
    if strict and _has_faint_class(levels):
        raise BadPicture(
            "has a few low values beside 255, which may be the numbers of classes: save what counts as white"
        )
    weights = Image.fromarray(levels).convert("RGB")
    return _checked(weights, levels.max() / 255) if strict else weights


def moving_hole(frames: np.ndarray) -> np.ndarray:
    """Return where a mask video is white, or has its one colour. It is given channels first, from 0 to 1."""
    brightness = frames.max(axis=0, keepdims=True)
    peak = round(255 * float(brightness.max()))
    is_label = peak == 1 or 255 * np.ptp(frames, axis=0).max() >= _LEAST_COLOUR
    return brightness >= (peak / 510 if is_label else 0.5)


def _full_weight(least: float, most: float) -> int:
    """Return the value that means a weight of 1. Tools write 1, 255 or 65535, in a file of any depth."""
    if not (least >= 0 and most <= 65535):
        raise BadPicture("has values outside 0 to 65535, so its scale is unknown: save it as a PNG")
    return next(full for full in (1, 255, 65535) if most <= full)


def _checked(weights: Image.Image, heaviest: float) -> Image.Image:
    if 0 < heaviest < _FAINTEST:
        raise BadPicture(
            f"weighs at most {heaviest:.1%}, so its values may be the numbers of classes: save what counts as white"
        )
    return weights


def _require_one_colour(pixels: np.ndarray, brightness: np.ndarray, colour: np.ndarray) -> None:
    bright = pixels[brightness > brightness.max() / 4].astype(np.float32)
    strongest = pixels.reshape(-1, 3)[colour.argmax()].astype(np.float32)
    cosines = bright @ strongest / (np.linalg.norm(bright, axis=1) * np.linalg.norm(strongest))
    if np.mean(cosines < _SAME_COLOUR) > _STRAY_SHARE:
        raise BadPicture("has several colours, so what counts is unknown: save that as white, and the rest as black")


def _is_black_and_white(pixels: np.ndarray) -> bool:
    black, white = ((test.all(axis=1).sum() / max(1, len(pixels))) for test in (pixels < 16, pixels > 239))
    return black + white > 0.9 and min(black, white) > _STRAY_SHARE


def _has_faint_class(levels: np.ndarray) -> bool:
    """Say whether it looks like a map of classes with 255 for "ignore". A soft edge or a JPEG has many more levels."""
    shares = np.bincount(levels.ravel(), minlength=256) / levels.size
    is_faint = shares[1 : round(255 * _FAINTEST)].max() > _STRAY_SHARE
    return bool(is_faint and shares[0] and shares[255] and np.count_nonzero(shares) <= 8)
