"""Imported once by the fork server, so that starting a rank takes no time."""

import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"

from shardtrain.commands.libraries import quiet_libraries

quiet_libraries()

import diffusers  # noqa: E402
import PIL.Image  # noqa: E402
import torch._dynamo  # noqa: E402
import torch.utils.tensorboard  # noqa: E402, F401
import transformers.conversion_mapping  # noqa: E402

import shardtrain.training.run  # noqa: E402, F401
import tests.support.faults  # noqa: E402
import tests.support.pairs  # noqa: E402
import tests.support.runs  # noqa: E402, F401
from shardtrain.families.registry import FAMILIES  # noqa: E402

for family in FAMILIES:
    for name in [family.pipeline, *(support.pipeline for support in family.supports if hasattr(support, "pipeline"))]:
        getattr(diffusers, name)
_ = transformers.T5EncoderModel, transformers.CLIPTextModel, transformers.Qwen3Model
# Every rank would otherwise build these tables at their first use. The first compiles a thousand regular expressions.
transformers.conversion_mapping.get_checkpoint_conversion_mapping("t5")
_ = diffusers.DDPMScheduler._get_compatibles()
PIL.Image.preinit()
# Otherwise a rank's first garbage collection copies every page of what it has inherited.
gc.freeze()
