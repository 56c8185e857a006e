"""Conditioning transforms, which make a ControlNet's input from the image itself."""

from abc import ABC, abstractmethod
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np
from PIL import Image, ImageFilter

from shardtrain.config.registry import Component, Registry
from shardtrain.utils.errors import ShardtrainError


class Transform(Component, ABC):
    # Each use draws one of these, and validation takes the middle one. They are few, so that all can be precomputed.
    strengths: ClassVar[tuple[Any, ...]] = (None,)
    # What `code` needs.
    imports: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def usual_strength(cls) -> Any:
        return cls.strengths[len(cls.strengths) // 2]

    @classmethod
    def check_installed(cls) -> None:
        """Refuse early if a package is lacking."""

    @staticmethod
    @abstractmethod
    def apply(image: Image.Image, strength: Any) -> Image.Image:
        """Return an RGB picture of the same size, given one that is already cut to the size of training."""

    @staticmethod
    @abstractmethod
    def code(name: str, strength: Any) -> str:
        """Return an expression that does the same to the variable `name`, for the model card."""


class Canny(Transform):
    name = "canny"
    # The lower and the upper threshold.
    strengths = ((50, 100), (100, 200), (150, 300))
    imports = ("import cv2, numpy", "from PIL import Image")

    @classmethod
    def check_installed(cls) -> None:
        if not find_spec("cv2"):
            raise ShardtrainError("--conditioning_transform canny needs OpenCV: pip install opencv-python-headless")

    @staticmethod
    def apply(image: Image.Image, strength: Any) -> Image.Image:
        import cv2

        return Image.fromarray(cv2.Canny(np.asarray(image), strength[0], strength[1])).convert("RGB")

    @staticmethod
    def code(name: str, strength: Any) -> str:
        return f"Image.fromarray(cv2.Canny(numpy.asarray({name}), {strength[0]}, {strength[1]})).convert('RGB')"


class Gray(Transform):
    name = "gray"

    @staticmethod
    def apply(image: Image.Image, strength: Any) -> Image.Image:
        return image.convert("L").convert("RGB")

    @staticmethod
    def code(name: str, strength: Any) -> str:
        return f"{name}.convert('L').convert('RGB')"


class Blur(Transform):
    name = "blur"
    # The radius is the image's short side over this.
    strengths = (128, 64, 32)
    imports = ("from PIL import ImageFilter",)

    @staticmethod
    def apply(image: Image.Image, strength: Any) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(min(image.size) / strength))

    @staticmethod
    def code(name: str, strength: Any) -> str:
        return f"{name}.filter(ImageFilter.GaussianBlur(min({name}.size) / {strength}))"


class Downscale(Transform):
    name = "downscale"
    strengths = (2, 4, 8)

    @staticmethod
    def apply(image: Image.Image, strength: Any) -> Image.Image:
        return image.reduce(strength).resize(image.size)

    @staticmethod
    def code(name: str, strength: Any) -> str:
        return f"{name}.reduce({strength}).resize({name}.size)"


TRANSFORMS: Registry[type[Transform]] = Registry("--conditioning_transform", Canny, Gray, Blur, Downscale)
