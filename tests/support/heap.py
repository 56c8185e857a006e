"""Memory as glibc counts it. torch's profiler misses the buffers that gloo's own threads free."""

import ctypes

from torch.utils._python_dispatch import TorchDispatchMode


class _Counts(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


_mallinfo2 = ctypes.CDLL(None).mallinfo2
_mallinfo2.restype = _Counts
_MAPPED, _IN_ARENAS = 4, 7


def _in_use():
    counts = _mallinfo2().counts
    return counts[_MAPPED] + counts[_IN_ARENAS]


class Heap(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._start, self.most_added = _in_use(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.most_added = max(self.most_added, _in_use() - self._start)
        return result
