"""The methods that shardtrain knows."""

from shardtrain.config.registry import Registry
from shardtrain.methods.controlnet import ControlNet
from shardtrain.methods.full import Full
from shardtrain.methods.ip_adapter import IpAdapter
from shardtrain.methods.lora import Lora
from shardtrain.methods.method import Method
from shardtrain.methods.textual_inversion import TextualInversion

METHODS: Registry[type[Method]] = Registry("--method", ControlNet, Full, Lora, TextualInversion, IpAdapter)
