"""Making images with the stock pipeline, shared out among the ranks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import nn

from shardtrain.families.family import Family
from shardtrain.runtime.device import release_cached_memory, seeded
from shardtrain.runtime.files import appearing_whole
from shardtrain.runtime.log import progress_bar
from shardtrain.runtime.private import tree_map_only
from shardtrain.runtime.stop import Stopped, StopRequest
from shardtrain.runtime.world import World
from shardtrain.sharding.summon import summon_full_params
from shardtrain.sharding.wrap import is_sharded, reshard
from shardtrain.training.models import ModelSet


class Request(NamedTuple):
    prompt: str
    conditioning: Image.Image | None
    size: tuple[int, int]
    seed: int
    path: Path
    # None for the pipeline's own number.
    steps: int | None = None


class Sampler:
    def __init__(self, family: Family, world: World, stop: StopRequest) -> None:
        self._family = family
        self._world = world
        self._stop = stop

    def from_models(self, models: ModelSet, requests: list[Request]) -> None:
        """Write each image once, leaving the models as they were. A collective."""
        lockstep = models.layout.validation_mode == "sharded"
        models.is_sampling = True
        with models.borrowing(models.names), ExitStack() as stack:
            components = {}
            for name, model in models.loaded.items():
                if is_sharded(model) and not lockstep:
                    dtype = self._family.dtype if name in models.trained else None
                    components[name] = stack.enter_context(summon_full_params(model, dtype=dtype))
                else:
                    components[name] = stack.enter_context(evaluating(model))
            self.from_pipeline(
                self._family.make_pipeline(components, self._family.tokenizers), requests, lockstep=lockstep
            )
            del components, model
        models.is_sampling = False
        release_cached_memory(self._world.device)

    def from_pipeline(self, pipeline: Any, requests: list[Request], *, lockstep: bool = False) -> None:
        """A collective. Unless in lockstep, a rank with no image to make needs no pipeline."""
        world, stop = self._world, self._stop
        mine = requests[world.rank :: world.size]
        # Each call of a sharded model is a collective, so a rank with nothing left to do repeats an image.
        rounds = -(-len(requests) // world.size) if lockstep else len(mine)
        if not rounds:
            stop.raise_if_agreed()
            return

        def leave_if_stopping(module: nn.Module, arguments: Any) -> None:
            if stop.agreed() if lockstep else stop.noticed():
                raise Stopped

        with ExitStack() as stack, progress_bar("making images", rounds, "image", delay=10) as bar:
            if self._family.config.compile:
                # Compiling again, for other shapes and without gradients, would take longer than sampling.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            _match_input_dtypes(pipeline, self._family, stack)
            first = getattr(pipeline, "controlnet", None) or getattr(pipeline, self._family.denoiser)
            stack.enter_context(first.register_forward_pre_hook(leave_if_stopping, prepend=True))
            try:
                for index in range(rounds):
                    image = self._generate(pipeline, mine[index] if index < len(mine) else requests[0])
                    if index < len(mine):
                        with appearing_whole(mine[index].path) as scratch:
                            image.save(scratch, "PNG")
                    bar.update()
            except Stopped:
                pass  # Raised again below, on all ranks.
        stop.raise_if_agreed()

    def _generate(self, pipeline: Any, request: Request) -> Image.Image:
        family = self._family
        arguments = family.call_arguments(request.prompt, *request.size)
        if request.steps:
            arguments["num_inference_steps"] = request.steps
        if request.conditioning:
            arguments[family.control_argument] = request.conditioning
        # SD3's ControlNet pipeline also draws from the global generator.
        with seeded(request.seed, self._world.device):
            return pipeline(**arguments, generator=torch.Generator().manual_seed(request.seed)).images[0]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[nn.Module]:
    # Module by module, since checkpointing leaves some layers of a frozen model in train mode.
    modes = {module: module.training for module in model.modules()}
    try:
        yield model.eval()
    finally:
        for module, mode in modes.items():
            module.training = mode
        reshard(model)


def _match_input_dtypes(pipeline: Any, family: Family, stack: ExitStack) -> None:
    """Stock pipelines expect one dtype throughout. Here the VAE may be fp32, and a sharded model reports the
    dtype that it is stored in, not the one that it computes in."""
    wanted = [(getattr(pipeline, name, None), family.dtype) for name in (family.denoiser, "controlnet")]
    if vae := getattr(pipeline, "vae", None):
        wanted += [(module, vae.dtype) for module in (vae.encoder, vae.post_quant_conv or vae.decoder)]
    for module, dtype in wanted:

        def cast(module: nn.Module, arguments: Any, keywords: Any, dtype: torch.dtype = dtype) -> Any:
            # Timesteps have fewer dimensions, and keep their precision.
            return tree_map_only(
                torch.Tensor,
                lambda t: t.to(dtype) if t.is_floating_point() and t.ndim > 1 else t,
                (arguments, keywords),
            )

        if module is not None and family.dtype != torch.float32:
            stack.enter_context(module.register_forward_pre_hook(cast, with_kwargs=True))
