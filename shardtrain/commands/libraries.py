"""Filters that cut other libraries' output down to what a user can act on."""

import logging
import os
import re
import warnings
from textwrap import shorten

from shardtrain.distributed.launch.launchers import is_first_on_node
from shardtrain.utils.log import log

_MOST_CHARACTERS = 500
# What diffusers and transformers say of our own calls, or of themselves, and not of the user's input.
_NOISE = re.compile(
    "torchao|requires torchvision|new embeddings will be initialized|No LoRA keys associated to"
    r"|You have disabled the safety checker|should be kept in float32: \[\]"
)


class _Relay(logging.Handler):
    """A handler that passes each of a library's warnings on once, as one of ours."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = " ".join(record.getMessage().split())
        if message not in self._said and not _NOISE.search(message):
            self._said.add(message)
            log.warning(f"{record.name.partition('.')[0]}: {shorten(message, _MOST_CHARACTERS)}")


def quiet_libraries() -> None:
    """Call before importing diffusers, which has much to say even then. The user's own variables win."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    # It prints a traceback for an error that it then raises.
    logging.getLogger("torch._subclasses.fake_tensor").addFilter(lambda record: record.exc_info is None)
    # It warns of in-place changes to a block's output, which stock models do not make.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")

    from diffusers.utils import logging as diffusers_logging
    from huggingface_hub.utils import enable_progress_bars
    from transformers.utils import logging as transformers_logging

    for name, library in (("diffusers", diffusers_logging), ("transformers", transformers_logging)):
        library.disable_progress_bar()
        if f"{name.upper()}_VERBOSITY" not in os.environ:
            library.get_logger(name).handlers = [_Relay()]
    if not is_first_on_node():
        warnings.simplefilter("ignore")
    elif "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        enable_progress_bars()  # A download is worth showing.
