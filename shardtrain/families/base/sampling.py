"""What a stock pipeline needs in order to run around a run's own models."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from shardtrain.families.base.codecs import VAE
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.utils.torch_internals import tree_map_only


@contextmanager
def casting_inputs(pipeline: Any, denoisers: Iterable[str], dtype: torch.dtype) -> Iterator[None]:
    """Cast what a pipeline gives its models, since it expects one dtype throughout.

    Here the VAE may be fp32, and a sharded model reports the dtype that it is stored in, not its compute dtype.
    """
    with ExitStack() as stack:
        if dtype != torch.float32:
            for name in denoisers:
                hook = getattr(pipeline, name).register_forward_pre_hook(partial(_cast, dtype), with_kwargs=True)
                stack.enter_context(hook)
            # Keywords are left alone here, since a video VAE hands its parts caches that they change in place.
            vae: Any = getattr(pipeline, VAE, None)
            for part in (vae.encoder, getattr(vae, "post_quant_conv", None) or vae.decoder) if vae else ():
                stack.enter_context(
                    part.register_forward_pre_hook(lambda _, given: (given[0].to(vae.dtype), *given[1:]))
                )
        yield


def _cast(dtype: torch.dtype, module: nn.Module, arguments: Any, keywords: Any) -> Any:
    # Timesteps keep their precision. They have fewer dimensions, unless there is one for each token.
    cast, cast_keywords = tree_map_only(
        torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() and t.ndim > 1 else t, (arguments, keywords)
    )
    return cast, cast_keywords | {name: value for name, value in keywords.items() if name == "timestep"}


class AbsentEncoder(nn.Module):
    """A text encoder's place in a pipeline that is given embeddings.

    With None there, some pipelines would draw their noise in the dtype that the denoiser is stored in.
    """

    def __init__(self, base: BaseModel, name: str, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.config = base.component_class(name).config_class.from_dict(base.components[name].config())
        self.dtype, self.device = dtype, device


@contextmanager
def decoding_in_tiles(vae: Any) -> Iterator[None]:
    vae.enable_tiling()
    try:
        yield
    finally:
        vae.disable_tiling()
