"""Kinds of model: their components, encoders, objective and forward call."""

from shardtrain.families.family import Family
from shardtrain.families.flux import Flux
from shardtrain.families.sd import StableDiffusion
from shardtrain.families.sd3 import StableDiffusion3
from shardtrain.families.sdxl import StableDiffusionXL
from shardtrain.families.unconditional import Unconditional

FAMILIES: tuple[type[Family], ...] = (
    StableDiffusion,
    StableDiffusionXL,
    StableDiffusion3,
    Flux,
    Unconditional,
)
