// The handler that XLA calls. It follows a launch function, and uses XLA's C interface alone, which builds quickly.
//
// Its one attribute says where each argument of the launch is, as a letter and a number: `a` the address of an operand,
// `r` that of a result, `s` the value of an operand, `i` and `u` an integer, and `f` the bits of a double. An address
// is followed by a colon and the bytes there. A result that updates an operand then has `=` and that operand's number.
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

// A tensor of the launch. `source` holds its values on entry, and is null for an output.
struct Tensor {
  size_t position, bytes;
  uint64_t source, result;
};

// The kernel must see arrays that are separate values, but XLA keeps to that only loosely. When it fuses the call with
// the slices of a loop, as under vmap, it ignores that a result updates an operand. And it may put a result where an
// operand lies that nothing else needs.
const char* separate(std::vector<Tensor>& tensors, Handle stream, Allocator& allocator) {
  const auto copy = [&](uint64_t to, const Tensor& from) {
    return !from.bytes || !TILEC_DRIVER(cuMemcpyDtoDAsync, to, from.source, from.bytes, stream);
  };
  for (Tensor& read : tensors) {
    bool is_overwritten = false;
    for (const Tensor& written : tensors) {
      is_overwritten |= written.result && read.source < written.result + written.bytes &&
                        written.result < read.source + read.bytes;
    }
    if (!read.source || !is_overwritten || read.source == read.result) continue;
    const uint64_t spare = allocator.allocate(read.bytes);
    if (!spare || !copy(spare, read)) return "tilec could not copy an operand that shares memory with a result";
    read.source = spare;
  }
  for (const Tensor& each : tensors) {
    if (each.source && each.result && each.source != each.result && !copy(each.result, each))
      return "tilec could not copy an operand to the result that updates it";
  }
  return nullptr;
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
  std::vector<Tensor> tensors;
  const auto address = [](void* buffer) { return (uint64_t)(uintptr_t)((XLA_FFI_Buffer*)buffer)->data; };
  for (char* next = &places[0]; *next;) {
    const char kind = *next++;
    const uint64_t number = strtoull(next, &next, 10);
    if (kind == 'a' || kind == 'r') {
      Tensor tensor = {values.size(), strtoull(next + 1, &next, 10), 0, 0};
      if (kind == 'a') tensor.source = address(frame->args.args[number]);
      if (kind == 'r') tensor.result = address(frame->rets.rets[number]);
      if (*next == '=') tensor.source = address(frame->args.args[strtoull(next + 1, &next, 10)]);
      tensors.push_back(tensor);
    }
    next += *next == ' ';
    Value value = {kind == 'i' ? Whole((int64_t)number) : Whole(number), 0};
    if (kind == 'f') memcpy(&value.real, &number, sizeof number);
    if (kind == 's' && !fetch(*(XLA_FFI_Buffer*)frame->args.args[number], current.stream, value))
      return xla_error(frame->api, XLA_FFI_Error_Code_INTERNAL, "tilec could not read a traced scalar from the GPU");
    values.push_back(value);
  }
  XlaAllocator allocator(frame);
  if (const char* problem = separate(tensors, current.stream, allocator))
    return xla_error(frame->api, XLA_FFI_Error_Code_INTERNAL, problem);
  for (const Tensor& each : tensors) values[each.position].whole = each.result ? each.result : each.source;
  const int status = tilec_run(values.data(), current.stream, &allocator);
  const auto code = status == TILEC_BAD_ARGUMENT ? XLA_FFI_Error_Code_INVALID_ARGUMENT : XLA_FFI_Error_Code_INTERNAL;
  return status ? xla_error(frame->api, code, last_error) : nullptr;
}
