"""These are the families that shardtrain knows."""

from shardtrain.config.registry import Registry
from shardtrain.families.family import Family
from shardtrain.families.flux import Flux
from shardtrain.families.sd import StableDiffusion
from shardtrain.families.sd3 import StableDiffusion3
from shardtrain.families.sdxl import StableDiffusionXL
from shardtrain.families.unconditional import Unconditional

FAMILIES: Registry[type[Family]] = Registry(
    "the family", StableDiffusion, StableDiffusionXL, StableDiffusion3, Flux, Unconditional
)
