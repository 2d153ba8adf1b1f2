"""GPU memory straight from the driver, for when no tensor library is at hand."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilec.dtypes import BY_NAME, DType
from tilec.runtime import driver
from tilec.runtime.arrays import Array, reach, row_major


class _Allocation:
    def __init__(self, card: driver.Device, nbytes: int) -> None:
        with card.current():
            self.address = int(driver.call("cuMemAlloc", max(nbytes, 1)))
        weakref.finalize(self, _free, card, self.address).atexit = False


def _free(card: driver.Device, address: int) -> None:
    with card.current():
        driver.bindings().cuMemFree(address)  # waits for the kernels that use it


def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, device: int) -> Array:
    allocation = _Allocation(driver.device(device), reach(shape, strides) * dtype.bytes)
    return Array(allocation.address, shape, strides, dtype.storage, device, allocation)


def upload(values: NDArray[Any]) -> Array:
    """A row-major copy on the current device."""
    card, dense = driver.current_device(), np.asarray(values, order="C")
    array = allocate(dense.shape, row_major(dense.shape), BY_NAME[str(dense.dtype)], card.index)
    if dense.size:
        with card.current():
            driver.call("cuMemcpyHtoD", array.address, dense.ctypes.data, dense.nbytes)
    return array


def download(array: Array) -> NDArray[Any]:
    """Waits for the device, then copies."""
    flat = np.empty(reach(array.shape, array.strides), BY_NAME[array.dtype].as_numpy())
    with driver.device(array.device).current():
        driver.call("cuCtxSynchronize")
        if flat.size:
            driver.call("cuMemcpyDtoH", flat.ctypes.data, array.address, flat.nbytes)
    return np.ndarray(array.shape, flat.dtype, flat, strides=[stride * flat.itemsize for stride in array.strides])
