// Number types, errors and settings that every part uses.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <sstream>
#include <string>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

// The driver API's result codes, under their own names.
#define RESULTS(X)                                  \
  X(CUDA_SUCCESS, 0)                                \
  X(CUDA_ERROR_INVALID_VALUE, 1)                    \
  X(CUDA_ERROR_OUT_OF_MEMORY, 2)                    \
  X(CUDA_ERROR_NOT_INITIALIZED, 3)                  \
  X(CUDA_ERROR_INVALID_DEVICE, 101)                 \
  X(CUDA_ERROR_INVALID_CONTEXT, 201)                \
  X(CUDA_ERROR_NO_BINARY_FOR_GPU, 209)              \
  X(CUDA_ERROR_INVALID_PTX, 218)                    \
  X(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, 222)        \
  X(CUDA_ERROR_INVALID_HANDLE, 400)                 \
  X(CUDA_ERROR_ILLEGAL_STATE, 401)                  \
  X(CUDA_ERROR_NOT_FOUND, 500)                      \
  X(CUDA_ERROR_NOT_READY, 600)                      \
  X(CUDA_ERROR_ILLEGAL_ADDRESS, 700)                \
  X(CUDA_ERROR_CONTEXT_IS_DESTROYED, 709)           \
  X(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, 712) \
  X(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, 713)     \
  X(CUDA_ERROR_MISALIGNED_ADDRESS, 716)             \
  X(CUDA_ERROR_LAUNCH_FAILED, 719)                  \
  X(CUDA_ERROR_NOT_PERMITTED, 800)                  \
  X(CUDA_ERROR_NOT_SUPPORTED, 801)                  \
  X(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900)     \
  X(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, 901)     \
  X(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906)        \
  X(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, 908)

#define ENUMERATOR(name, code) name = code,
enum Result { RESULTS(ENUMERATOR) };
#undef ENUMERATOR

struct Error {
  Result code;
  std::string message;  // Empty if there is nothing to print: it was printed before, or callers expect the code.
};

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold]] void fail(Result code, const Parts&... parts) {
  throw Error{code, join(parts...)};
}

inline std::string hex(u64 value) { return join("0x", std::hex, value); }

inline u64 setting(const char* name, u64 otherwise) {
  const char* text = std::getenv(name);
  return text && *text ? std::strtoull(text, nullptr, 10) : otherwise;
}

// api/control.cpp changes these while the device is idle.
inline u64 sampled_blocks = setting("CUDASIM_SAMPLE", 0);
inline u64 is_stubbed = setting("CUDASIM_STUB", 0);
inline u64 memory_capacity = setting("CUDASIM_MEMORY", 80ull << 30);

inline bool checks_races() {
  static const bool in_whole_runs = setting("CUDASIM_RACES", 1);
  static const bool in_sampled_runs = setting("CUDASIM_RACES", 0);
  return sampled_blocks ? in_sampled_runs : in_whole_runs;
}
