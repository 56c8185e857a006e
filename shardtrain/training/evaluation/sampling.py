"""Making samples with the stock pipeline, shared out among the ranks."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import nn

from shardtrain.distributed.device import release_cached_memory, seeded, send_all
from shardtrain.distributed.faults.stop import Stopped
from shardtrain.families.base.family import CAPTIONS
from shardtrain.families.base.sampling import AbsentEncoder, decoding_in_tiles
from shardtrain.methods.method import Method
from shardtrain.methods.roles import MODEL, role_of
from shardtrain.sharding.context.parallel import undivided
from shardtrain.sharding.fsdp.summon import summon_full_params
from shardtrain.sharding.fsdp.wrap import is_sharded, reshard
from shardtrain.training.evaluation.cases import Case
from shardtrain.training.models import ModelSet
from shardtrain.training.runtime import Runtime
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import atomic_write
from shardtrain.utils.log import PATIENCE_SECONDS, progress_bar


class Request(NamedTuple):
    case: Case
    seed: int
    path: Path
    # None for the pipeline's own number.
    steps: int | None = None


class Sampler:
    def __init__(self, runtime: Runtime, method: Method) -> None:
        self._method, self._family = method, method.family
        self._world, self._stop = runtime.world, runtime.stop

    def from_models(self, models: ModelSet, requests: list[Request]) -> None:
        """Write each image once, leaving the models as they were. Every rank must call this."""
        lockstep = models.samples_in_lockstep
        models.is_sampling = True
        components: dict[str, Any] = self.absent_encoders(requests)
        names = [name for name in models.names if name not in components and role_of(name) == MODEL]
        with models.borrowing(names), ExitStack() as stack:
            for name in names:
                model = models.loaded[name]
                if is_sharded(model) and not lockstep:
                    dtype = self._family.dtype if name in models.trained else None
                    components[name] = stack.enter_context(summon_full_params(model, dtype=dtype))
                else:
                    components[name] = stack.enter_context(evaluating(model))
            pipeline = self._method.make_pipeline(components, self._family.tokenizers)
            self.from_pipeline(pipeline, requests, lockstep=lockstep, tiled=models.layout.tiles_vae)
            del components, model, pipeline
        models.is_sampling = False
        release_cached_memory(self._world.device)

    def absent_encoders(self, requests: list[Request]) -> dict[str, AbsentEncoder]:
        """Return what takes the text encoders' places in the pipeline, if the prompts are encoded."""
        family = self._family
        names = family.encoders[CAPTIONS].models if requests[0].case.embeddings else ()
        return {name: AbsentEncoder(family.base, name, family.dtype, self._world.device) for name in names}

    def from_pipeline(self, pipeline: Any, requests: list[Request], *, lockstep: bool = False, tiled: bool) -> None:
        """Write each sample once. Every rank must call this, but one with nothing to do may have no pipeline."""
        world, stop = self._world, self._stop
        mine = requests[world.rank :: world.size]
        # Each call of a sharded model is a collective, so a rank with nothing left to do repeats an image.
        rounds = -(-len(requests) // world.size) if lockstep else len(mine)
        if not rounds:
            stop.raise_if_agreed()
            return

        bar, steps = progress_bar("making images", rounds, "image", delay=PATIENCE_SECONDS), count(1)

        def before_each_step(module: nn.Module, arguments: Any) -> None:
            bar.set_postfix_str(f"{next(steps)} denoising steps", refresh=False)
            bar.update(0)
            if stop.agreed() if lockstep else stop.noticed():
                raise Stopped

        # In lockstep, the others may be in a collective with a rank that fails, and it must not wait for them.
        with nullcontext() if lockstep else world.channel.sharing_failure(), ExitStack() as stack, bar:
            # Compiling again, for other shapes and without gradients, would take longer than sampling.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self._family.sampling(pipeline, self._method.denoisers))
            stack.enter_context(decoding_in_tiles(pipeline.vae) if tiled else nullcontext())
            for name in (self._method.denoisers[0], *self._family.sampling_models):
                stack.enter_context(getattr(pipeline, name).register_forward_pre_hook(before_each_step, prepend=True))
            unused = Path(stack.enter_context(TemporaryDirectory()), "unused") if rounds > len(mine) else Path()
            with suppress(Stopped):  # It is raised again below, on all ranks.
                for request in mine + [requests[0]._replace(path=unused)] * (rounds - len(mine)):
                    self._generate(pipeline, request)
                    bar.update()
                    if lockstep:
                        stop.raise_if_agreed()  # A rank that could not write its image says so here.
        stop.raise_if_agreed()

    def _generate(self, pipeline: Any, request: Request) -> None:
        case = request.case
        arguments = {**self._method.call_arguments(case.prompt, *case.size), **case.pictures}
        if embeddings := case.embeddings:
            # Some pipelines have a negative prompt by default, and refuse it beside embeddings.
            texts = {"prompt", "negative_prompt"} & inspect.signature(pipeline.__call__).parameters.keys()
            arguments |= dict.fromkeys(texts) | send_all(dict(embeddings), self._world.device)
        if request.steps:
            arguments["num_inference_steps"] = request.steps
        arguments["generator"] = torch.Generator().manual_seed(request.seed)
        try:
            request.path.parent.mkdir(parents=True, exist_ok=True)
            # SD3's ControlNet pipeline also draws from the global generator.
            with seeded(request.seed, self._world.device), atomic_write(request.path) as scratch:
                self._family.write_sample(pipeline, arguments, scratch)
        except OSError as error:
            raise ShardtrainError(f"cannot write {request.path}: {error.strerror or error}") from error


@contextmanager
def evaluating(model: nn.Module) -> Iterator[nn.Module]:
    # Module by module, since checkpointing leaves some layers of a frozen model in train mode.
    modes = {module: module.training for module in model.modules()}
    try:
        with undivided(model):
            yield model.eval()
    finally:
        for module, mode in modes.items():
            module.training = mode
        reshard(model)
