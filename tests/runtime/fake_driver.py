"""A stand-in for libcuda under the real cuda-python: two Hopper cards whose launches run in the simulator.

It follows the driver's rules on contexts, and records each launch. `install` changes the process for good.
"""

import ctypes
import functools
import math
import re
import subprocess
import tempfile
import threading
import traceback
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilec import sim
from tilec.runtime import variants
from tilec.sim.tensormap import MapFields
from tilec.toolchain.file_names import cubin_with_paths

INVALID_VALUE, INVALID_DEVICE, INVALID_CONTEXT, INVALID_HANDLE, LAUNCH_FAILED = 1, 101, 201, 400, 719
CONTEXTS = (0x1000, 0x2000)
DEFAULT_SHARED_LIMIT = 48 << 10
SMS, BLOCKS_PER_SM = 3, 2
COOPERATIVE, CLUSTER, DEPENDENT = 2, 4, 6  # launch attributes

# cuda-python finds every function through cuGetProcAddress.
SHIM = """
static void *(*find)(const char *);
void set_finder(void *finder) { find = finder; }
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long flags, int *status) {
  *found = find(name);
  if (status) *status = !*found;
  return 0;
}
int cuDriverGetVersion(int *version) { return ((int (*)(int *))find("cuDriverGetVersion"))(version); }
"""


class Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint), ("stream", c_uint64),
        ("attributes", POINTER(Attribute)), ("attribute_count", c_uint),
    )  # fmt: skip


@dataclass
class Function:
    context: int
    ptx: str
    entry: str
    shared_limit: int = DEFAULT_SHARED_LIMIT


@dataclass
class Launched:
    device: int
    stream: int
    grid: tuple
    attributes: dict
    args: list
    ptx: str


def exported(*argtypes):
    def mark(method):
        method.argtypes = argtypes
        return method

    return mark


class Contexts(threading.local):
    def __init__(self):
        self.stack = []


class FakeDriver:
    def __init__(self):
        self.launches, self.encoded_maps, self.memory = [], 0, []
        self.marks_all_as_large = False  # tensor maps, where Blackwell's drivers do so with some
        self.capturing, self.queries = set(), []
        self.capability, self.shared_bytes, self.version = (9, 0), 227 << 10, 13020
        self.contexts, self._modules, self._functions, self._binaries = Contexts(), [], [], []
        self._simulating = threading.Lock()

    def install(self):
        self.table = {
            name: ctypes.CFUNCTYPE(c_int, *method.argtypes)(functools.partial(self._call, method))
            for name in dir(self)
            if name.startswith("cu") and (method := getattr(self, name))
        }
        self._finder = ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._find)
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "libcuda.so.1")
            command = ["gcc", "-xc", "-", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library]
            subprocess.run(command, input=SHIM, text=True, check=True)
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL).set_finder(self._finder)
        build = variants.build

        def build_and_remember(*args):
            self._binaries.append(binary := build(*args))
            return binary

        variants.build = build_and_remember

    def _find(self, name):
        return ctypes.cast(self.table.get(name.decode()), c_void_p).value

    def _call(self, method, *args):
        try:
            return method(*args) or 0
        except Exception:
            traceback.print_exc()
            return LAUNCH_FAILED

    @property
    def context(self):
        return self.contexts.stack[-1] if self.contexts.stack else None

    def allocate(self, nbytes):
        raw = np.full(nbytes + 256, 0xFF, np.uint8)
        self.memory.append(block := raw[-raw.ctypes.data % 256 :][:nbytes])
        return block

    @exported(c_uint)
    def cuInit(self, flags):
        return flags and INVALID_VALUE

    @exported(POINTER(c_int))
    def cuDriverGetVersion(self, version):
        version[0] = self.version

    @exported(POINTER(c_int))
    def cuDeviceGetCount(self, count):
        count[0] = len(CONTEXTS)

    @exported(POINTER(c_int), c_int)
    def cuDeviceGet(self, device, index):
        device[0] = index
        return index not in (0, 1) and INVALID_DEVICE

    @exported(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"Fake GPU\0junk", 13)

    @exported(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = {16: SMS, 75: self.capability[0], 76: self.capability[1], 97: self.shared_bytes}[attribute]

    @exported(POINTER(c_uint64), c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = CONTEXTS[device]

    @exported(c_uint64)
    def cuCtxPushCurrent(self, context):
        self.contexts.stack.append(context)

    @exported(POINTER(c_uint64))
    def cuCtxPopCurrent(self, context):
        context[0] = self.contexts.stack.pop()

    @exported(POINTER(c_int))
    def cuCtxGetDevice(self, device):
        if not self.context:
            return INVALID_CONTEXT
        device[0] = CONTEXTS.index(self.context)

    @exported(POINTER(c_uint64))
    def cuCtxGetCurrent(self, context):
        context[0] = self.context or 0

    @exported(c_uint64, POINTER(c_uint64))
    def cuCtxGetId(self, context, number):
        number[0] = context

    @exported(c_uint64, POINTER(c_uint64))
    def cuStreamGetCtx(self, stream, context):
        context[0] = CONTEXTS[0]
        return not stream and INVALID_CONTEXT

    @exported(c_uint64)
    def cuStreamSynchronize(self, stream):
        self.queries.append(f"wait for {stream}")

    @exported()
    def cuCtxSynchronize(self):
        return not self.context and INVALID_CONTEXT

    @exported(POINTER(c_int))
    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.contexts.mode = getattr(self.contexts, "mode", 0), mode[0]

    @exported(POINTER(c_uint64), c_size_t)
    def cuMemAlloc(self, address, nbytes):
        address[0] = self.allocate(nbytes).ctypes.data
        return INVALID_CONTEXT if not self.context else not nbytes and INVALID_VALUE

    @exported(c_uint64)
    def cuMemFree(self, address):
        self.memory = [block for block in self.memory if block.ctypes.data != address]

    @exported(c_void_p, c_void_p, c_size_t)
    def cuMemcpyHtoD(self, destination, source, nbytes):
        ctypes.memmove(destination, source, nbytes)
        return not self.context and INVALID_CONTEXT

    cuMemcpyDtoH = cuMemcpyHtoD

    @exported(c_void_p, c_void_p, c_size_t, c_uint64)
    def cuMemcpyDtoHAsync(self, destination, source, nbytes, stream):
        ctypes.memmove(destination, source, nbytes)

    cuMemcpyDtoDAsync = cuMemcpyDtoHAsync

    @exported(POINTER(c_uint64), c_void_p)
    def cuModuleLoadData(self, module, image):
        if not self.context:
            return INVALID_CONTEXT
        # An ELF header holds offsets near the file's end, so equal headers make the longer read safe.
        ptx = next(
            binary.ptx
            for binary in reversed(self._binaries)
            for cubin in (binary.cubin, cubin_with_paths(binary.cubin, binary.paths))
            if all(ctypes.string_at(image, n) == cubin[:n] for n in (64, len(cubin)))
        )
        self._modules.append((self.context, ptx))
        module[0] = len(self._modules)

    @exported(POINTER(c_uint64), c_uint64, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        self._functions.append(Function(*self._modules[module - 1], name.decode()))
        function[0] = len(self._functions)

    @exported(c_uint64, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute != 8 or value > self.shared_bytes:
            return INVALID_VALUE
        self._functions[function - 1].shared_limit = value

    @exported(c_uint64, POINTER(c_int))
    def cuStreamIsCapturing(self, stream, status):
        self.queries.append("capture")
        status[0] = stream in self.capturing
        return not self.context and INVALID_CONTEXT

    @exported(POINTER(c_int), c_uint64, c_int, c_size_t)
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, blocks, function, threads, shared_bytes):
        self.queries.append("blocks")
        blocks[0] = BLOCKS_PER_SM
        return self.context != self._functions[function - 1].context and INVALID_HANDLE

    @exported(POINTER(c_int), c_uint64, POINTER(Config))
    def cuOccupancyMaxActiveClusters(self, clusters, function, config):
        self.queries.append("clusters")
        cluster = _cluster(config[0])
        if cluster == (1, 1, 1) or any(np.array(config[0].grid) % cluster):
            return INVALID_VALUE
        clusters[0] = SMS * BLOCKS_PER_SM // math.prod(cluster)
        return self.context != self._functions[function - 1].context and INVALID_HANDLE

    @exported(c_void_p, c_int, c_uint32, c_uint64, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint32)] * 2, *[c_int] * 4)
    def cuTensorMapEncodeTiled(self, out, dtype, rank, address, dims, strides, box, steps, *modes):
        if not self.context:
            return INVALID_CONTEXT
        arrays = map(tuple, (dims[:rank], strides[: rank - 1], box[:rank], steps[:rank]))
        fields = MapFields(dtype, address, *arrays, *modes)
        if not strides or fields.refusal():
            return INVALID_VALUE
        self.encoded_maps += 1
        ctypes.memmove(out, fields.encode(), 128)
        c_uint64.from_address(out + 8).value |= self.marks_all_as_large << 21

    @exported(POINTER(Config), c_uint64, POINTER(c_void_p), c_void_p)
    def cuLaunchKernelEx(self, config, handle, parameters, extra):
        config, function = config[0], self._functions[handle - 1]
        if self.context != function.context:
            return INVALID_HANDLE if self.context else INVALID_CONTEXT
        if config.shared_bytes > function.shared_limit or 0 in config.grid or extra:
            return INVALID_VALUE
        declared = re.search(rf"\.entry {function.entry}\((.*?)\)", function.ptx, re.DOTALL)[1]
        params = re.findall(r"\.[bsuf](\d+) [^,\[]*(?:\[(\d+)\])?", declared)
        args = [ctypes.string_at(parameters[i], int(bits) // 8 * int(n or 1)) for i, (bits, n) in enumerate(params)]
        attributes = {attribute.id: attribute.value[0] for attribute in config.attributes[: config.attribute_count]}
        device, grid = CONTEXTS.index(self.context), tuple(config.grid)
        self.launches.append(Launched(device, config.stream, grid, attributes, args, function.ptx))
        with self._simulating:
            sim.run_ptx(
                _parse(function.ptx), args, grid=grid, block=tuple(config.block), entry=function.entry,
                shared_bytes=config.shared_bytes, memory=list(self.memory), cluster=_cluster(config),
                cooperative=COOPERATIVE in attributes,
            )  # fmt: skip


def _cluster(config):
    attributes = config.attributes[: config.attribute_count]
    return next((tuple(attribute.value[:3]) for attribute in attributes if attribute.id == CLUSTER), (1, 1, 1))


_parse = functools.cache(sim.parse)
