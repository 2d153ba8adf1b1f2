// The handler that XLA calls. It follows a launch function, and uses XLA's C interface alone, which builds quickly.
//
// Its one attribute says where each argument of the launch is, as a letter and a number: `a` the address of an operand,
// `r` that of a result, `s` the value of an operand, `i` and `u` an integer, and `f` the bits of a double.
#include <stdlib.h>

#include <string>

#include "xla/ffi/api/c_api.h"

namespace {

#define XLA_ARGUMENTS(type, name) \
  type name = {};                 \
  name.struct_size = type##_STRUCT_SIZE

XLA_FFI_Error* xla_error(const XLA_FFI_Api* api, XLA_FFI_Error_Code code, const char* message) {
  XLA_ARGUMENTS(XLA_FFI_Error_Create_Args, error);
  error.message = message;
  error.errc = code;
  return api->XLA_FFI_Error_Create(&error);
}

// XLA's memory is reused in the order of the stream, so it may go back as soon as the launch is on it.
class XlaAllocator final : public Allocator {
 public:
  explicit XlaAllocator(XLA_FFI_CallFrame* frame) : frame_(frame) {}

  uint64_t allocate(size_t bytes) override {
    XLA_ARGUMENTS(XLA_FFI_DeviceMemory_Allocate_Args, request);
    request.ctx = frame_->ctx;
    request.size = bytes + 256;
    request.alignment = 16;  // the most that XLA promises
    if (failed(frame_->api->XLA_FFI_DeviceMemory_Allocate(&request))) return 0;
    lent_.push_back({request.data, request.size});
    return ((uintptr_t)request.data + 255) / 256 * 256;
  }

  ~XlaAllocator() {
    for (const auto& block : lent_) {
      XLA_ARGUMENTS(XLA_FFI_DeviceMemory_Free_Args, request);
      request.ctx = frame_->ctx;
      request.data = block.first;
      request.size = block.second;
      failed(frame_->api->XLA_FFI_DeviceMemory_Free(&request));
    }
  }

 private:
  bool failed(XLA_FFI_Error* error) {
    XLA_ARGUMENTS(XLA_FFI_Error_Destroy_Args, request);
    request.error = error;
    if (error) frame_->api->XLA_FFI_Error_Destroy(&request);
    return error != nullptr;
  }

  XLA_FFI_CallFrame* const frame_;
  std::vector<std::pair<void*, size_t>> lent_;
};

// A scalar that XLA computed is on the GPU, and the launch needs it here.
bool fetch(const XLA_FFI_Buffer& buffer, Handle stream, Value& value) {
  union {
    int32_t s32;
    uint32_t u32;
    int64_t s64;
    uint64_t u64;
    float f32;
    double f64;
  } host;
  const XLA_FFI_DataType type = buffer.dtype;
  const bool is_wide = type == XLA_FFI_DataType_S64 || type == XLA_FFI_DataType_U64 || type == XLA_FFI_DataType_F64;
  if (TILEC_DRIVER(cuMemcpyDtoHAsync, (void*)&host, buffer.data, size_t(is_wide ? 8 : 4), stream)) return false;
  if (TILEC_DRIVER(cuStreamSynchronize, stream)) return false;
  switch (type) {
    case XLA_FFI_DataType_S32: value.whole = host.s32; return true;
    case XLA_FFI_DataType_U32: value.whole = host.u32; return true;
    case XLA_FFI_DataType_S64: value.whole = host.s64; return true;
    case XLA_FFI_DataType_U64: value.whole = host.u64; return true;
    case XLA_FFI_DataType_F32: value.real = host.f32; return true;
    case XLA_FFI_DataType_F64: value.real = host.f64; return true;
    default: return false;
  }
}

}  // namespace

extern "C" XLA_FFI_Error* tilec_handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata = *((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata.traits = 0;  // not for command buffers: it may allocate, and wait
    return nullptr;
  }
  XLA_ARGUMENTS(XLA_FFI_Stream_Get_Args, current);
  current.ctx = frame->ctx;
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_Stream_Get(&current)) return error;

  const XLA_FFI_ByteSpan& attribute = *(XLA_FFI_ByteSpan*)frame->attrs.attrs[0];
  std::string places(attribute.ptr, attribute.len);
  std::vector<Value> values;
  for (char* next = &places[0]; *next;) {
    const char kind = *next++;
    const uint64_t number = strtoull(next, &next, 10);
    next += *next == ' ';
    Value value = {kind == 'i' ? Whole((int64_t)number) : Whole(number), 0};
    if (kind == 'f') memcpy(&value.real, &number, sizeof number);
    if (kind == 'a') value.whole = (uintptr_t)((XLA_FFI_Buffer*)frame->args.args[number])->data;
    if (kind == 'r') value.whole = (uintptr_t)((XLA_FFI_Buffer*)frame->rets.rets[number])->data;
    if (kind == 's' && !fetch(*(XLA_FFI_Buffer*)frame->args.args[number], current.stream, value))
      return xla_error(frame->api, XLA_FFI_Error_Code_INTERNAL, "tilec could not read a traced scalar from the GPU");
    values.push_back(value);
  }
  XlaAllocator allocator(frame);
  const int status = tilec_run(values.data(), current.stream, &allocator);
  const auto code = status == TILEC_BAD_ARGUMENT ? XLA_FFI_Error_Code_INVALID_ARGUMENT : XLA_FFI_Error_Code_INTERNAL;
  return status ? xla_error(frame->api, code, last_error) : nullptr;
}
