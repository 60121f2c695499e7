"""Transforms of images. Their `in_keys` default to `"pixels"`."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from rlkit.envs.transforms.maps import Keys, MonotonicMap, as_float
from rlkit.specs import Spec, bounds
from rlkit.specs.leaves import between


class ToTensorImage(MonotonicMap):
    """Turns `[..., height, width, channels]` into `[..., channels, height, width]` of `dtype`.

    Whole numbers that become floats are divided by 255, so `dtype=torch.uint8` only moves the
    channels. Pass `channels_last=False` for images whose channels already come first.

    >>> from tensordict import TensorDict
    >>> frame = TensorDict(pixels=torch.full((4, 6, 3), 255, dtype=torch.uint8))
    >>> image = ToTensorImage()(frame)["pixels"]
    >>> image.shape, image.max()
    (torch.Size([3, 4, 6]), tensor(1.))
    """

    trusted = True
    _usual_keys = ("pixels",)

    def __init__(
        self,
        in_keys: Keys = None,
        out_keys: Keys = None,
        *,
        dtype: torch.dtype = torch.float32,
        channels_last: bool = True,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.dtype, self.channels_last = dtype, channels_last

    def map(self, value: Tensor) -> Tensor:
        if value.is_floating_point() and not self.dtype.is_floating_point:
            raise ValueError(f"An image of {value.dtype} would lose its values as {self.dtype}.")
        image = (value.movedim(-1, -3) if self.channels_last else value).contiguous().to(self.dtype)
        return image / 255 if image.is_floating_point() and not value.is_floating_point() else image


class GrayScale(MonotonicMap):
    """Turns RGB `[..., 3, height, width]` into its luma, `[..., 1, height, width]`."""

    trusted = True
    _usual_keys = ("pixels",)

    def map(self, value: Tensor) -> Tensor:
        if value.shape[-3:-2] != (3,):
            raise ValueError(
                f"GrayScale takes [..., 3, height, width], but got {tuple(value.shape)}. "
                "ToTensorImage moves the channels there."
            )
        red, green, blue = as_float(value).split(1, -3)
        # The weights are 0.299, 0.587 and 0.114. In this form white stays exactly white.
        return _like(blue + 0.299 * (red - blue) + 0.587 * (green - blue), value)


class Resize(MonotonicMap):
    """Resizes the last two dimensions to `[h, w]`, or to a square. It keeps the dtype."""

    trusted = True
    _usual_keys = ("pixels",)

    def __init__(
        self,
        w: int,
        h: int | None = None,
        interpolation: Literal["bilinear", "area", "nearest"] = "bilinear",
        in_keys: Keys = None,
        out_keys: Keys = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.w, self.h, self.interpolation = w, w if h is None else h, interpolation
        if not all(isinstance(side, int) and side > 0 for side in (self.w, self.h)):
            raise ValueError(f"w and h must be positive whole numbers, but got {w!r} and {h!r}.")
        if interpolation not in ("bilinear", "area", "nearest"):
            raise ValueError(
                f'interpolation is "bilinear", "area" or "nearest", but got {interpolation!r}.'
            )

    def map(self, value: Tensor) -> Tensor:
        planes = value.reshape(-1, 1, value.shape[-2], value.shape[-1])
        planes = planes if value.dtype == torch.float64 else planes.float()
        mode = "nearest-exact" if self.interpolation == "nearest" else self.interpolation
        resized = interpolate(planes, (self.h, self.w), mode=mode, antialias=mode == "bilinear")
        if value.is_floating_point():  # Rounding could take an average outside the spec.
            resized = resized.clamp(planes.amin((2, 3), True), planes.amax((2, 3), True))
        return _like(resized, value).reshape(*value.shape[:-2], self.h, self.w)

    def map_spec(self, spec: Spec) -> Spec:
        shape, (low, high) = self.map(spec.zero()).shape, bounds(spec)
        low, high = low.amin((-2, -1), True), high.amax((-2, -1), True)
        return between(low.expand(shape), high.expand(shape), spec.dtype)


def _like(image: Tensor, original: Tensor) -> Tensor:
    return (image if original.is_floating_point() else image.round()).to(original.dtype)
