// Lets XLA's CPU runtime call a handler that is meant for a GPU, by lending it a stream and an allocator.
#include <stdlib.h>

#include "xla/ffi/api/c_api.h"

static void (*note_memory)(void* data, size_t elements, int dtype);
extern "C" {
int lent_blocks;
}

static void note_buffers(void** buffers, int64_t count) {
  for (int64_t at = 0; at < count; ++at) {
    const XLA_FFI_Buffer& buffer = *(XLA_FFI_Buffer*)buffers[at];
    size_t elements = 1;
    for (int64_t axis = 0; axis < buffer.rank; ++axis) elements *= buffer.dims[axis];
    note_memory(buffer.data, elements, buffer.dtype);
  }
}

extern "C" XLA_FFI_Error* call_on_host(XLA_FFI_CallFrame* frame, XLA_FFI_Handler* handler, decltype(note_memory) note) {
  if (frame->extension_start) return handler(frame);
  note_memory = note;
  note_buffers(frame->args.args, frame->args.size);
  note_buffers(frame->rets.rets, frame->rets.size);
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = (void*)0x77;
    return nullptr;
  };
  api.XLA_FFI_DeviceMemory_Allocate = [](XLA_FFI_DeviceMemory_Allocate_Args* args) -> XLA_FFI_Error* {
    note_memory(args->data = malloc(args->size), args->size, XLA_FFI_DataType_U8);
    ++lent_blocks;
    return nullptr;
  };
  api.XLA_FFI_DeviceMemory_Free = [](XLA_FFI_DeviceMemory_Free_Args* args) -> XLA_FFI_Error* {
    free(args->data);
    --lent_blocks;
    return nullptr;
  };
  XLA_FFI_CallFrame copy = *frame;
  copy.api = &api;
  return handler(&copy);
}
