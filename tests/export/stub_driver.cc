// A libcuda.so.1 that prints each launch and runs nothing. It is written against NVIDIA's own header.
// STUB_SIZES has the bytes of each parameter of each launch, and STUB_CARD the compute capability, such as 90.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace {

const CUcontext kContext = (CUcontext)0x1000;
std::vector<CUcontext> contexts{kContext};
std::vector<std::string> modules, functions;
std::istringstream sizes(getenv("STUB_SIZES") ? getenv("STUB_SIZES") : "");
CUdeviceptr next_address = 0x70000000;

std::string hex(const void* data, size_t count) {
  std::string text;
  for (size_t at = 0; at < count; ++at) {
    const unsigned char byte = ((const unsigned char*)data)[at];
    text += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
  }
  return text;
}

CUresult allocate(CUdeviceptr* address, size_t bytes) {
  printf("allocate %zu\n", bytes);
  *address = next_address += 0x100000;
  return CUDA_SUCCESS;
}

CUresult attribute(int* value, CUdevice_attribute which, CUdevice) {
  const int card = atoi(getenv("STUB_CARD"));
  *value = std::map<int, int>{{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, card / 10},
                              {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, card % 10},
                              {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 3},
                              {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10}}
               .at(which);
  return CUDA_SUCCESS;
}

CUresult encode(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, const cuuint64_t* dims,
                const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps,
                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion l2,
                CUtensorMapFloatOOBfill fill) {
  std::vector<cuuint32_t> words{(cuuint32_t)(uintptr_t)address, rank, type, interleave, swizzle, l2, fill};
  for (cuuint32_t axis = 0; axis < rank; ++axis)
    words.insert(words.end(), {(cuuint32_t)dims[axis], axis ? (cuuint32_t)strides[axis - 1] : 0, box[axis], steps[axis]});
  words.resize(32);
  words[2] |= 1 << 21;  // marks the tensor as large, as Blackwell's drivers do with some small ones too
  memcpy(map, words.data(), sizeof *map);
  return CUDA_SUCCESS;
}

CUresult encode_im2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                       const cuuint64_t* dims, const cuuint64_t* strides, const int* lower, const int* upper,
                       cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps, CUtensorMapInterleave interleave,
                       CUtensorMapSwizzle swizzle, CUtensorMapL2promotion l2, CUtensorMapFloatOOBfill fill) {
  printf("im2col from %d %d to %d %d\n", lower[0], lower[1], upper[0], upper[1]);
  const cuuint32_t box[] = {channels, pixels, 0, 0};
  return encode(map, type, rank, address, dims, strides, box, steps, interleave, swizzle, l2, fill);
}

CUresult launch(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  printf("launch %s grid %u %u %u block %u %u %u shared %u stream %p", functions.at((size_t)function - 1).c_str(),
         config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX, config->blockDimY, config->blockDimZ,
         config->sharedMemBytes, (void*)config->hStream);
  for (unsigned at = 0; at < config->numAttrs; ++at) {
    const CUlaunchAttribute& each = config->attrs[at];
    const size_t bytes = each.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION ? sizeof each.value.clusterDim : sizeof(int);
    printf(" attribute %d=%s", each.id, hex(&each.value, bytes).c_str());
  }
  for (size_t bytes; sizes >> bytes && bytes;) printf(" %s", hex(*parameters++, bytes).c_str());
  printf("\n");
  return CUDA_SUCCESS;
}

// The cast checks each stand-in against the header's declaration.
#define STUB(name, ...) {#name, (void*)static_cast<decltype(&name)>(__VA_ARGS__)}
#define DOES(...) { __VA_ARGS__; return CUDA_SUCCESS; }

const std::map<std::string, void*> table = {
    STUB(cuInit, [](unsigned) DOES()),
    STUB(cuDeviceGet, [](CUdevice* device, int) DOES(*device = 0)),
    STUB(cuDeviceGetName, [](char* name, int, CUdevice) DOES(strcpy(name, "Stub GPU"))),
    STUB(cuDeviceGetAttribute, attribute),
    STUB(cuDevicePrimaryCtxRetain, [](CUcontext* context, CUdevice) DOES(*context = kContext)),
    STUB(cuCtxGetCurrent, [](CUcontext* context) DOES(*context = contexts.back())),
    STUB(cuCtxGetDevice, [](CUdevice* device) DOES(*device = 0)),
    STUB(cuCtxGetId, [](CUcontext, unsigned long long* id) DOES(*id = 1)),
    STUB(cuCtxPushCurrent, [](CUcontext context) DOES(contexts.push_back(context))),
    STUB(cuCtxPopCurrent, [](CUcontext* context) DOES(*context = contexts.back(), contexts.pop_back())),
    STUB(cuThreadExchangeStreamCaptureMode, [](CUstreamCaptureMode*) DOES()),
    STUB(cuStreamIsCapturing, [](CUstream, CUstreamCaptureStatus* status) DOES(*status = CU_STREAM_CAPTURE_STATUS_NONE)),
    STUB(cuModuleLoadData, [](CUmodule* module, const void* image)  // the ELF header tells the variants apart
         DOES(modules.push_back(hex(image, 64)), *module = (CUmodule)modules.size())),
    STUB(cuModuleGetFunction, [](CUfunction* function, CUmodule module, const char* name)
         DOES(functions.push_back(name + (" of " + modules.at((size_t)module - 1))), *function = (CUfunction)functions.size())),
    STUB(cuFuncSetAttribute, [](CUfunction, CUfunction_attribute which, int value)
         DOES(printf("set %d to %d\n", which, value))),
    STUB(cuOccupancyMaxActiveBlocksPerMultiprocessor, [](int* count, CUfunction, int, size_t) DOES(*count = 2)),
    STUB(cuOccupancyMaxActiveClusters, [](int* count, CUfunction, const CUlaunchConfig*) DOES(*count = 3)),
    STUB(cuMemAlloc, allocate),
    STUB(cuMemAllocAsync, [](CUdeviceptr* address, size_t bytes, CUstream) { return allocate(address, bytes); }),
    STUB(cuMemFree, [](CUdeviceptr) DOES()),
    STUB(cuMemFreeAsync, [](CUdeviceptr, CUstream) DOES(printf("free\n"))),
    STUB(cuTensorMapEncodeTiled, encode),
    STUB(cuTensorMapEncodeIm2col, encode_im2col),
    STUB(cuLaunchKernelEx, launch),
};

}  // namespace

extern "C" CUresult cuGetProcAddress(const char* name, void** found, int, cuuint64_t, CUdriverProcAddressQueryResult* status) {
  *found = table.count(name) ? table.at(name) : nullptr;
  if (status) *status = *found ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
