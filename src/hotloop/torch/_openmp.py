"""PyTorch's OpenMP threads, which a `Module` uses in place of hotloop's own.

They spin for milliseconds after each of PyTorch's operations, so other threads would have to share
their cores: a pass then takes up to twice as long.
"""

import ctypes

import torch

from hotloop._backends import forks

# Only GNU's OpenMP and those that imitate it have this. PyTorch's Linux builds use GNU's.
_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _PARALLEL:
    _PARALLEL.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
    _PARALLEL.restype = None


def in_each_thread(function: int, arguments: bytes) -> bool:
    """A `ForeignPool`. It asks for all the threads, since OpenMP would end those left over."""
    if not _PARALLEL or forks.is_child():  # a child has its parent's pool, without the threads
        return False
    _PARALLEL(function, arguments, torch.get_num_threads(), 0)
    return True
