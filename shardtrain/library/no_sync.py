"""Accumulating gradients without sending them between the ranks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from shardtrain.sharding.fsdp.wrap import fsdp_units
from shardtrain.sharding.shards import trains
from shardtrain.utils.torch_internals import managed_parameters

# The units in an open block, which an inner block must not switch back.
_deferring: WeakSet[nn.Module] = WeakSet()


@contextmanager
def no_sync(*models: nn.Module) -> Iterator[None]:
    """Keep the gradients of the block's passes on each rank, until the first backward pass after it reduces them.

    This saves traffic, but every rank holds whole gradients meanwhile. The models may be wrapped in any way.
    """
    with ExitStack() as stack:
        for model in filter(trains, models):
            wrappers = (m for m in model.modules() if isinstance(m, DistributedDataParallel | FullyShardedDataParallel))
            if (outermost := next(wrappers, None)) is not None:
                stack.enter_context(outermost.no_sync())
            for unit in fsdp_units(model):
                if unit not in _deferring:
                    stack.enter_context(_deferred(unit))
        yield


@contextmanager
def _deferred(unit: Any) -> Iterator[None]:
    if any(each.gathered is None for each in managed_parameters(unit)):
        # Without syncing, FSDP fails on a unit that has never been gathered, such as one that the pass skips.
        unit.unshard()
        unit.reshard()
    _deferring.add(unit)
    unit.set_requires_gradient_sync(False, recurse=False)
    try:
        yield
    finally:
        unit.set_requires_gradient_sync(True, recurse=False)
        _deferring.remove(unit)
