"""The families that shardtrain knows."""

from shardtrain.config.registry import Registry
from shardtrain.families.base.family import Family
from shardtrain.families.flux import Flux, FluxKontext
from shardtrain.families.flux2 import Flux2, Flux2Klein
from shardtrain.families.qwen_image import QwenImage
from shardtrain.families.qwen_image_edit import QwenImageEdit, QwenImageEditPlus
from shardtrain.families.sana import Sana
from shardtrain.families.sd import StableDiffusion
from shardtrain.families.sd3 import StableDiffusion3
from shardtrain.families.sdxl import StableDiffusionXL
from shardtrain.families.unconditional import Unconditional
from shardtrain.families.wan import Wan, WanImageToVideo
from shardtrain.families.wan_vace import WanVace
from shardtrain.families.z_image import ZImage

FAMILIES: Registry[type[Family]] = Registry(
    "the family",
    StableDiffusion,
    StableDiffusionXL,
    StableDiffusion3,
    Flux,
    FluxKontext,
    Flux2,
    Flux2Klein,
    QwenImage,
    QwenImageEdit,
    QwenImageEditPlus,
    ZImage,
    Sana,
    Wan,
    WanImageToVideo,
    WanVace,
    Unconditional,
)
