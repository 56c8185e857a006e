"""Prompts encoded ahead of sampling, so that the text encoders need not share the device with the denoiser."""

import inspect
from typing import Any

import diffusers
import torch

from shardtrain.data.fields import CAPTION, picture_fields
from shardtrain.data.index.items import each_of
from shardtrain.data.media.images import from_image
from shardtrain.families.base.family import CAPTIONS
from shardtrain.families.base.text_to_image import TextToImage
from shardtrain.planning.job import Job
from shardtrain.training.evaluation.cases import Case
from shardtrain.training.models import ModelSet
from shardtrain.utils.log import PATIENCE_SECONDS, progress_bar
from shardtrain.utils.torch_internals import tree_map_only


@torch.no_grad()
def with_embeddings(cases: list[Case], job: Job, models: ModelSet, device: torch.device) -> list[Case]:
    """Return the cases with their prompts encoded, on the host, if the text encoders are frozen.

    Every rank must call this. Each encodes all of the prompts, since the encoders may be sharded.
    """
    method, family = job.method, job.method.family
    if not (cases and job.prompt_encoders):
        return cases
    assert isinstance(family, TextToImage)
    taken = inspect.signature(getattr(diffusers, family.pipeline).__call__).parameters
    caption = next(field for field in method.fields if field.name == CAPTION)
    seen = [field for field in picture_fields(method.fields) if field.name in caption.encoder_also_reads]
    made: dict[object, dict[str, Any]] = {}

    def encode(text: str, case: Case) -> dict[str, Any]:
        if (key := (text, id(case) if seen else None)) not in made:
            pictures = [each_of(case.pictures[field.pipeline_argument or ""]) for field in seen]
            pixels = [[torch.from_numpy(from_image(picture))[None] for picture in each] for each in pictures]
            arguments = family.prompt_arguments(family.encoders[CAPTIONS].run(models.loaded, device, [[text], *pixels]))
            made[key] = tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().clone(), arguments)
        return made[key]

    encoded = []
    with (
        models.borrowing(job.prompt_encoders),
        progress_bar("encoding prompts", len(cases), "prompt", delay=PATIENCE_SECONDS) as bar,
    ):
        for case in cases:
            texts = method.call_arguments(case.prompt, *case.size)
            embeddings = dict(encode(texts["prompt"], case))
            if "negative_prompt_embeds" in taken and family.guidance_argument not in family.few_step_arguments:
                negative = encode(texts.get("negative_prompt") or "", case)
                embeddings |= {f"negative_{name}": value for name, value in negative.items()}
            encoded.append(case._replace(embeddings=embeddings))
            bar.update()
    return encoded
