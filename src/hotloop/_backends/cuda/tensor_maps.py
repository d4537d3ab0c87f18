"""Encodes the descriptions by which Hopper's tensor memory accelerator reads an array."""

import ctypes

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from hotloop._backends.cuda.batch_tiles import BOX
from hotloop._backends.cuda.driver import Gpu, checked
from hotloop._backends.cuda.job import TensorMap

_BYTES = 128
_ITEMSIZE = 2


def encode(gpu: Gpu, address: int, shape: TensorMap) -> NDArray[np.uint8]:
    """For boxes of one pixel, which land in swizzled slots."""
    strides = shape.columns, shape.pixels * shape.columns
    with gpu.current():
        encoded = checked(
            driver.cuTensorMapEncodeTiled(
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                3,
                address,
                [driver.cuuint64_t(size) for size in shape],
                [driver.cuuint64_t(_ITEMSIZE * stride) for stride in strides],
                [driver.cuuint32_t(size) for size in (BOX, 1, BOX)],
                [driver.cuuint32_t(1)] * 3,
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    return np.frombuffer(ctypes.string_at(encoded.getPtr(), _BYTES), np.uint8)
