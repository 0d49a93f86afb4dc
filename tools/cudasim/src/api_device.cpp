// Entry points for the driver, the device and contexts.
#include <dlfcn.h>

#include <cstring>

#include "api.h"

namespace {

const int DEVICE_COUNT = setting("CUDASIM_DEVICES", 1);  // They share one memory and one queue.

// An H100's figures, by the numbers of CUdevice_attribute.
int attribute(int which) {
  switch (which) {
    case 1: return MOST_THREADS;
    case 2 ... 4: return LARGEST_BLOCK[which - 2];
    case 5 ... 7: return LARGEST_GRID[which - 5];
    case 8: return DEFAULT_SHARED_BYTES;
    case 97: return MOST_SHARED_BYTES;
    case 81: return MOST_SHARED_BYTES + 1024;  // Per multiprocessor.
    case 10: return LANES;
    case 12:
    case 82: return 65536;     // Registers.
    case 13: return 1755000;   // The clock, in kHz.
    case 16: return 132;       // Multiprocessors.
    case 38: return 50 << 20;  // The L2 cache.
    case 39: return 2048;      // Threads per multiprocessor.
    case 106: return 32;       // Blocks per multiprocessor.
    case 75: return 9;         // Compute capability 9.0.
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
#define NAME(code) \
  case code: return #code;
    NAME(CUDA_SUCCESS)
    NAME(CUDA_ERROR_INVALID_VALUE)
    NAME(CUDA_ERROR_OUT_OF_MEMORY)
    NAME(CUDA_ERROR_NOT_INITIALIZED)
    NAME(CUDA_ERROR_INVALID_DEVICE)
    NAME(CUDA_ERROR_INVALID_CONTEXT)
    NAME(CUDA_ERROR_INVALID_PTX)
    NAME(CUDA_ERROR_INVALID_HANDLE)
    NAME(CUDA_ERROR_NOT_FOUND)
    NAME(CUDA_ERROR_NOT_READY)
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
    NAME(CUDA_ERROR_MISALIGNED_ADDRESS)
    NAME(CUDA_ERROR_LAUNCH_FAILED)
    NAME(CUDA_ERROR_NOT_PERMITTED)
    NAME(CUDA_ERROR_NOT_SUPPORTED)
    NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
    NAME(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)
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

}  // namespace

API cuInit(unsigned) {
  pid_t none = 0;
  initialised_process.compare_exchange_strong(none, getpid());
  return guarded(Needs::Driver, [] {});
}

// Every entry point has the signature of CUDA 11.3, without a suffix such as _v2.
API cuGetProcAddress(const char* name, void** function, int, u64) {
  return guarded(Needs::Nothing, [&] {
    Dl_info self;
    dladdr(reinterpret_cast<void*>(name_of), &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD), name);
    if (!*function) fail(CUDA_ERROR_NOT_FOUND, name, " is not implemented");
  });
}

API cuGetErrorName(Result result, const char** name) { return *name = name_of(result), CUDA_SUCCESS; }
API cuGetErrorString(Result, const char** text) { return *text = "see cudasim's line on stderr", CUDA_SUCCESS; }
API cuDriverGetVersion(int* version) { return *version = setting("CUDASIM_VERSION", 13000), CUDA_SUCCESS; }

API cuDeviceGetCount(int* count) {
  return guarded(Needs::Driver, [&] { *count = DEVICE_COUNT; });
}
API cuDeviceGet(int* device, int number) {
  return on_device(number, [&] { *device = number; });
}
API cuDeviceGetUuid(char* uuid, int device) {
  return on_device(device, [&] { std::memcpy(uuid, join("cudasim device ", device).c_str(), 16); });
}
API cuDeviceGetAttribute(int* value, int which, int device) {
  return on_device(device, [&] { *value = attribute(which); });
}

API cuDeviceGetName(char* name, int size, int device) {
  return on_device(device, [&] { std::snprintf(name, size, "Simulated H100 (cudasim, on the CPU)"); });
}

API cuDevicePrimaryCtxRetain(Handle* context, int device) {
  return on_device(device, [&] { *context = FIRST_CONTEXT + device; });
}
API cuDevicePrimaryCtxRelease(int device) {
  return on_device(device, [] {});
}
API cuCtxPushCurrent(Handle context) {
  return on_device(0, [&] { context_stack.push_back(checked(context)); });
}
API cuCtxDestroy(Handle context) {
  return on_device(0, [&] { std::erase(context_stack, checked(context)); });
}
API cuCtxSynchronize() {
  return guarded(Needs::Context, [] { queue().wait(queue().mark()); });
}

API cuCtxCreate(Handle* context, unsigned, int device) {
  return on_device(device, [&] { context_stack.push_back(*context = FIRST_CONTEXT + device); });
}

API cuCtxSetCurrent(Handle context) {
  return guarded(Needs::Driver, [&] {
    if (!context_stack.empty()) context_stack.pop_back();
    if (context) context_stack.push_back(checked(context));
  });
}

API cuCtxGetCurrent(Handle* context) {
  return guarded(Needs::Driver, [&] { *context = context_stack.empty() ? 0 : context_stack.back(); });
}

API cuCtxPopCurrent(Handle* context) {
  return guarded(Needs::Context, [&] {
    if (context) *context = context_stack.back();
    context_stack.pop_back();
  });
}
