"""The demo's plug-in: a conditioning transform, with which `control` can find a sample's outline."""

from typing import Any

from PIL import Image

from shardtrain.data.media.transforms import TRANSFORMS, Transform
from shardtrain.demo.circles import outline_of


@TRANSFORMS.register
class Outline(Transform):
    name = "outline"
    imports = ("from shardtrain.demo.circles import outline_of",)

    @staticmethod
    def apply(image: Image.Image, strength: Any) -> Image.Image:
        return outline_of(image)

    @staticmethod
    def code(name: str, strength: Any) -> str:
        return f"outline_of({name})"
