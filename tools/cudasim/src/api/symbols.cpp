// The versions of entry points. As in the driver, a bare name is the oldest one, and cuda.h or cuGetProcAddress picks
// a later one such as cuMemAlloc_v2.
#include <dlfcn.h>

#include "api/api.h"
#include "arch.h"

namespace {

// The CUDA versions that brought _v2, _v3 and so on.
const auto& REVISIONS = *new std::map<std::string, std::vector<int>>{
    {"cuCtxCreate", {3020, 11040, 12050}},
    {"cuCtxDestroy", {4000}},
    {"cuCtxGetDevice", {13000}},
    {"cuCtxPopCurrent", {4000}},
    {"cuCtxPushCurrent", {4000}},
    {"cuCtxSynchronize", {13000}},
    {"cuDeviceGetUuid", {11040}},
    {"cuDevicePrimaryCtxRelease", {11000}},
    {"cuDeviceTotalMem", {3020}},
    {"cuEventDestroy", {4000}},
    {"cuEventElapsedTime", {12080}},
    {"cuGetProcAddress", {12000}},
    {"cuGraphAddKernelNode", {12000}},
    {"cuGraphInstantiate", {11000}},
    {"cuLaunchHostFunc", {13020}},
    {"cuMemAlloc", {3020}},
    {"cuMemAllocHost", {3020}},
    {"cuMemFree", {3020}},
    {"cuMemGetInfo", {3020}},
    {"cuMemHostGetDevicePointer", {3020}},
    {"cuMemHostRegister", {6050}},
    {"cuMemPrefetchAsync", {12020}},
    {"cuMemcpyDtoD", {3020}},
    {"cuMemcpyDtoDAsync", {3020}},
    {"cuMemcpyDtoH", {3020}},
    {"cuMemcpyDtoHAsync", {3020}},
    {"cuMemcpyHtoD", {3020}},
    {"cuMemcpyHtoDAsync", {3020}},
    {"cuModuleGetGlobal", {3020}},
    {"cuStreamBeginCapture", {10010}},
    {"cuStreamDestroy", {4000}},
};

void* look_up(std::string name, int version) {
  if (version > driver_version()) throw Error{CUDA_ERROR_INVALID_VALUE, ""};
  if (auto found = REVISIONS.find(name); found != REVISIONS.end())
    if (int count = std::ranges::count_if(found->second, [&](int since) { return since <= version; }))
      name += join("_v", count + 1);
  static void* self = [] {
    Dl_info library;
    dladdr(reinterpret_cast<void*>(look_up), &library);
    return dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  }();
  return dlsym(self, name.c_str());
}

Result obsolete(const char* name = __builtin_FUNCTION()) {
  auto refuse = [&] {
    fail(CUDA_ERROR_INVALID_CONTEXT, "the unversioned symbol is for CUDA 3 and older; call ", name, "_v2");
  };
  return guarded(Needs::Driver, refuse, name);
}

}  // namespace

API cuGetProcAddress(const char* name, void** function, int version, u64) {
  return guarded(Needs::Nothing, [&] {
    if (!(*function = look_up(name, version))) fail(CUDA_ERROR_NOT_FOUND, name, " is not implemented");
  });
}

// cuda-bindings asks for every name there is, so a missing one is no error here.
API cuGetProcAddress_v2(const char* name, void** function, int version, u64, int* is_missing) {
  return guarded(Needs::Nothing, [&] {
    *function = nullptr;
    *function = look_up(name, version);
    if (is_missing) *is_missing = !*function;
  });
}

// These take 32-bit addresses, or a context that is current on no thread, and a primary context suits neither.
API cuCtxPushCurrent() { return obsolete(); }
API cuCtxPopCurrent() { return obsolete(); }
API cuMemAlloc() { return obsolete(); }
API cuMemFree() { return obsolete(); }
API cuMemGetInfo() { return obsolete(); }
API cuMemcpyDtoD() { return obsolete(); }
API cuMemcpyDtoDAsync() { return obsolete(); }
API cuMemcpyDtoH() { return obsolete(); }
API cuMemcpyDtoHAsync() { return obsolete(); }
API cuMemcpyHtoD() { return obsolete(); }
API cuMemcpyHtoDAsync() { return obsolete(); }
