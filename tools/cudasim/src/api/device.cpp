// Entry points for the driver, the device and contexts.
#include <pthread.h>

#include <cstring>

#include "api/streams.h"
#include "arch.h"

namespace {

// By the numbers of CUdevice_attribute.
int attribute(int which) {
  switch (which) {
    case 1: return MOST_THREADS;
    case 2 ... 4: return LARGEST_BLOCK[which - 2];
    case 5 ... 7: return LARGEST_GRID[which - 5];
    case 8: return DEFAULT_SHARED_BYTES;
    case 97: return arch().most_shared_bytes;
    case 81: return arch().most_shared_bytes + 1024;  // Per multiprocessor.
    case 10: return LANES;
    case 12:
    case 82: return 65536;  // Registers.
    case 13: return arch().clock_khz;
    case 16: return arch().multiprocessors;
    case 38: return arch().l2_bytes;
    case 39: return 2048;  // Threads per multiprocessor.
    case 106: return 32;   // Blocks per multiprocessor.
    case 75: return arch().number / 10;
    case 19:
    case 41:
    case 83:
    case 89:
    case 113:
    case 115: return 1;  // Mapped, managed and pooled memory.
    case 17:
    case 18:
    case 76:
    case 88:
    case 114:
    case 122:
    case 126: return 0;
    default: fail(CUDA_ERROR_INVALID_VALUE, "the attribute ", which, " is not implemented");
  }
}

const char* name_of(Result result) {
  switch (result) {
#define NAME(name, code) \
  case name: return #name;
    RESULTS(NAME)
#undef NAME
  }
  return "CUDA_ERROR_UNKNOWN";
}

template <class F>
Result on_device(int device, F body, const char* name = __builtin_FUNCTION()) {
  auto run = [&] {
    if (device < 0 || device >= DEVICE_COUNT) fail(CUDA_ERROR_INVALID_DEVICE, "there is no device ", device);
    body();
  };
  return guarded(Needs::Driver, run, name);
}

Handle checked(Handle context) {
  if (context - FIRST_CONTEXT >= u64(DEVICE_COUNT)) fail(CUDA_ERROR_INVALID_CONTEXT, "there is no such context");
  return context;
}

Handle retain(int device) {
  context_references[device]++;
  return FIRST_CONTEXT + device;
}

void release_context(int device) {
  int count = context_references[device];
  do {
    if (!count) fail(CUDA_ERROR_INVALID_CONTEXT, "the context has not been retained");
  } while (!context_references[device].compare_exchange_weak(count, count - 1));
}

}  // namespace

API cuInit(unsigned) {
  if (Result refusal = guarded(Needs::Nothing, arch)) return refusal;
  if (Driver unused = Driver::Unused; driver_state.compare_exchange_strong(unused, Driver::Ready))
    pthread_atfork(nullptr, nullptr, [] { driver_state = Driver::Forked; });
  return guarded(Needs::Driver, [] {});
}

API cuGetErrorName(Result result, const char** name) { return *name = name_of(result), CUDA_SUCCESS; }
API cuGetErrorString(Result, const char** text) { return *text = "see cudasim's line on stderr", CUDA_SUCCESS; }
API cuDriverGetVersion(int* version) { return *version = driver_version(), CUDA_SUCCESS; }

API cuDeviceGetCount(int* count) {
  return guarded(Needs::Driver, [&] { *count = DEVICE_COUNT; });
}
API cuDeviceGet(int* device, int number) {
  return on_device(number, [&] { *device = number; });
}
API cuDeviceGetUuid(char* uuid, int device) {
  return on_device(device, [&] { std::memcpy(uuid, join("cudasim device ", device).c_str(), 16); });
}
API cuDeviceGetUuid_v2(char* uuid, int device) { return cuDeviceGetUuid(uuid, device); }
API cuDeviceTotalMem_v2(u64* bytes, int device) {
  return on_device(device, [&] { *bytes = memory_capacity; });
}
API cuDeviceGetAttribute(int* value, int which, int device) {
  return on_device(device, [&] { *value = attribute(which); });
}

API cuDeviceGetName(char* name, int size, int device) {
  return on_device(device, [&] { std::snprintf(name, size, "Simulated %s (cudasim, on the CPU)", arch().name); });
}

API cuDevicePrimaryCtxRetain(Handle* context, int device) {
  return on_device(device, [&] { *context = retain(device); });
}
API cuDevicePrimaryCtxRelease_v2(int device) {
  return on_device(device, [&] { release_context(device); });
}
API cuCtxPushCurrent_v2(Handle context) {
  return on_device(0, [&] { context_stack.push_back(checked(context)); });
}
API cuCtxDestroy_v2(Handle context) {
  return on_device(0, [&] {
    release_context(checked(context) - FIRST_CONTEXT);
    std::erase(context_stack, context);
  });
}
API cuCtxSynchronize() {
  return guarded(Needs::Context, [] { forbid_any_capture(), queue().wait(queue().mark()); });
}

API cuCtxCreate_v2(Handle* context, unsigned, int device) {
  return on_device(device, [&] { context_stack.push_back(*context = retain(device)); });
}

API cuCtxSetCurrent(Handle context) {
  return guarded(Needs::Driver, [&] {
    if (context) checked(context);
    if (!context_stack.empty()) context_stack.pop_back();
    if (context) context_stack.push_back(context);
  });
}

API cuCtxGetCurrent(Handle* context) {
  return guarded(Needs::Driver, [&] { *context = context_stack.empty() ? 0 : context_stack.back(); });
}

API cuCtxGetDevice(int* device) {
  return guarded(Needs::Context, [&] { *device = current_device(); });
}

API cuCtxPopCurrent_v2(Handle* context) {
  return guarded(Needs::Driver, [&] {
    if (context_stack.empty()) fail(CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
    if (context) *context = context_stack.back();
    context_stack.pop_back();
  });
}
