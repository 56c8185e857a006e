"""Ways of training: what trains, and how it is exported."""

from shardtrain.methods.controlnet import ControlNet
from shardtrain.methods.full import Full
from shardtrain.methods.lora import Lora
from shardtrain.methods.method import Method
from shardtrain.methods.textual_inversion import TextualInversion

METHODS: dict[str, type[Method]] = {
    "controlnet": ControlNet,
    "full": Full,
    "lora": Lora,
    "textual_inversion": TextualInversion,
}
