"""These are the families that shardtrain knows."""

from shardtrain.config.registry import Registry
from shardtrain.families.family import Family
from shardtrain.families.flux import Flux
from shardtrain.families.flux2 import Flux2, Flux2Klein
from shardtrain.families.qwen_image import QwenImage
from shardtrain.families.sd import StableDiffusion
from shardtrain.families.sd3 import StableDiffusion3
from shardtrain.families.sdxl import StableDiffusionXL
from shardtrain.families.unconditional import Unconditional
from shardtrain.families.z_image import ZImage

FAMILIES: Registry[type[Family]] = Registry(
    "the family",
    StableDiffusion,
    StableDiffusionXL,
    StableDiffusion3,
    Flux,
    Flux2,
    Flux2Klein,
    QwenImage,
    ZImage,
    Unconditional,
)
