"""CUDA graphs that freeze what real ones freeze: addresses, Python scalars and whatever the host computed.

A capture lists the device's operations and leaves no effect of them. A replay runs none of the pass's Python. It
repeats the list on the same memory, where whatever has been freed meanwhile reads as NaN. It runs as late as a real
device could: up to a mark when another stream waits for that, and to its end before anything else uses the device.
"""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.emulated_gpu import rules
from tests.support.emulated_gpu.places import is_real, on_device

# The number of operations in each replay that has been launched.
replays = []
_ALL_ONES = 0xFF  # A NaN in every floating-point format.


class _Address:
    """Where a tensor lies, without keeping its memory alive."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self._storage, self._bytes = weakref.ref(storage), storage.nbytes()
        self._dtype, self._geometry = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
        self._is_conjugate = tensor.is_conj()

    def tensor(self):
        storage = self._storage()
        if storage is None or storage.nbytes() < self._bytes:
            storage = torch.UntypedStorage(self._bytes).fill_(_ALL_ONES)
        tensor = torch.ops.aten.empty([0], dtype=self._dtype).set_(storage, *self._geometry)
        return tensor.conj() if self._is_conjugate else tensor


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if is_real(leaf)]


def _written(func, args, kwargs):
    if func.namespace == "c10d":
        return _tensors(args)
    named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    is_written = {each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write}
    return _tensors([value for name, value in named.items() if name in is_written])


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._steps, self._pool, self._before = [], set(), {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        written = [tensor for tensor in _written(func, args, kwargs) if on_device(tensor)]
        for storage in (tensor.untyped_storage() for tensor in written):
            if storage not in self._pool and storage not in self._before:
                with _disable_current_modes():
                    self._before[storage] = storage.clone()
        # Equal states stand for equal offsets into the generator's stream, to which recomputation goes back.
        draws_at = bytes(torch.get_rng_state().tolist()) if torch.Tag.nondeterministic_seeded in func.tags else None
        given = {tensor.untyped_storage() for tensor in _tensors((args, kwargs))}
        frozen = tree_map_only(torch.Tensor, self._frozen, (args, kwargs))
        result = func(*args, **kwargs)
        outputs = [
            each if on_device(each) and each.untyped_storage() not in given else None for each in _tensors(result)
        ]
        fresh = [each.untyped_storage() for each in outputs if each is not None]
        if fresh or (written and torch.Tag.inplace_view not in func.tags):
            self._pool.update(fresh)
            self._steps.append((func, frozen, [None if each is None else _Address(each) for each in outputs], draws_at))
        return result

    @staticmethod
    def _frozen(tensor):
        if on_device(tensor):
            return _Address(tensor)
        with _disable_current_modes():
            return tensor.detach().clone()

    def mark(self, event):
        self._steps.append(event)

    def undo(self):
        with _disable_current_modes():
            for storage, before in self._before.items():
                storage.copy_(before)
            for storage in self._pool:
                storage.fill_(_ALL_ONES)
        self._before = {}

    def replay(self):
        rules.run_queue()
        replays.append(len(self._steps))
        rules.queue.append(self._run())

    def _run(self):
        """Yield at each mark."""
        states = {}
        for step in self._steps:
            if not isinstance(step, tuple):
                yield step
                continue
            func, frozen, outputs, draws_at = step
            with _disable_current_modes(), torch.no_grad():
                if draws_at:
                    torch.set_rng_state(states.setdefault(draws_at, torch.get_rng_state()))
                args, kwargs = tree_map_only(_Address, _Address.tensor, frozen)
                result = func(*args, **kwargs)
                if func.namespace == "c10d":
                    torch.distributed.Work.unbox(result[-1]).wait()
                for output, value in zip(outputs, _tensors(result), strict=True):
                    if output is not None:
                        output.tensor().untyped_storage().copy_(value.untyped_storage())


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    if capture_error_mode == "global":
        raise rules.EmulationError("another thread's pinning would break this capture")
    state = torch.get_rng_state()
    rules.capturing.append(graph)
    try:
        with graph:
            yield
    finally:
        rules.capturing.pop()
        graph.undo()
        torch.set_rng_state(state)
