"""This module keeps other libraries' output to what a user can act on."""

import logging
import os
import warnings

from shardtrain.distributed.launchers import is_first_on_node


def quiet_libraries() -> None:
    """Call before importing diffusers, which has much to say even then. The user's own variables win."""
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    # It warns of in-place changes to a block's output, which stock models do not make.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")

    from diffusers.utils import logging as diffusers_logging
    from huggingface_hub.utils import enable_progress_bars
    from transformers.utils import logging as transformers_logging

    diffusers_logging.disable_progress_bar()
    transformers_logging.disable_progress_bar()
    if not is_first_on_node():
        warnings.simplefilter("ignore")
    elif "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        enable_progress_bars()  # A download is worth showing.
