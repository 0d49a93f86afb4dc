// Entry points of the simulator's own, which control.py calls.
#include <cstring>

#include "api.h"
#include "log.h"

namespace {

// Earlier work ends under the earlier settings.
template <class F>
Result when_idle(F body) {
  if (initialised_process == getpid()) queue().settle();
  body();
  return CUDA_SUCCESS;
}

}  // namespace

// A null path stops the log. The copy is never freed, since another thread may be writing a line.
API cudasimSetLog(const char* path) {
  return when_idle([&] { log_path = path ? strdup(path) : nullptr; });
}

API cudasimSwapSampledBlocks(u64* blocks) {
  return when_idle([&] { std::swap(sampled_blocks, *blocks); });
}

API cudasimSwapCapacity(u64* bytes) {
  return when_idle([&] { std::swap(memory_capacity, *bytes); });
}

API cudasimGetDeviceBytes(u64* bytes) {
  return when_idle([&] { *bytes = device_bytes(); });
}

API cudasimSetFaultDescriptor(int descriptor) {
  return when_idle([&] { fault_descriptor = descriptor; });
}
