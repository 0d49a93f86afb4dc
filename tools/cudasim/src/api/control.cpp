// Entry points of the simulator's own, which control.py calls.
#include <cstring>

#include "api/api.h"
#include "log.h"
#include "machine/memory.h"

namespace {

// Earlier work ends under the earlier settings.
template <class F>
Result when_idle(F body) {
  if (driver_state == Driver::Ready) queue().settle();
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

API cudasimSwapStubbed(u64* stubs) {
  return when_idle([&] { std::swap(is_stubbed, *stubs); });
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
