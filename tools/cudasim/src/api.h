// What the entry points share: error handling, handles, and the work that streams and graphs both take.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <any>
#include <atomic>
#include <vector>

#include "launch.h"
#include "queue.h"

#define API extern "C" [[gnu::visibility("default")]] Result

using Handle = u64;

inline std::atomic<pid_t> initialised_process = 0;
inline thread_local std::vector<Handle> context_stack;

constexpr Handle FIRST_CONTEXT = 0xc0;  // Each device has one context, and their handles follow each other.

inline int current_device() { return context_stack.back() - FIRST_CONTEXT; }

inline Queue& queue() {
  static Queue& only = *new Queue;
  return only;
}

enum class Needs { Nothing, Driver, Device, Context };

// Runs the body of an entry point, and turns an error into its code and a line on stderr.
template <class F>
Result guarded(Needs needs, F body, const char* name = __builtin_FUNCTION()) {
  try {
    if (needs >= Needs::Driver && initialised_process != getpid())
      fail(CUDA_ERROR_NOT_INITIALIZED, "cuInit was not called, or was called before a fork");
    if (needs >= Needs::Driver && Queue::is_inside()) fail(CUDA_ERROR_NOT_PERMITTED, "called from a host function");
    if (needs >= Needs::Device) queue().check_health();
    if (needs == Needs::Context && context_stack.empty())
      fail(CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
    body();
    return CUDA_SUCCESS;
  } catch (const Error& error) {
    if (!error.message.empty()) print({error.code, join(name, ": ", error.message)});
    return error.code;
  }
}

// Objects by handle. A handle is never used twice, so a stale one is noticed.
class Handles {
 public:
  template <class T>
  Handle add(std::shared_ptr<T> object) {
    std::lock_guard lock(mutex);
    objects[++last] = std::move(object);
    return last;
  }

  template <class T, class... Arguments>
  Handle make(Arguments&&... arguments) {
    return add(std::make_shared<T>(std::forward<Arguments>(arguments)...));
  }

  template <class T>
  std::shared_ptr<T> get(Handle handle) {
    std::lock_guard lock(mutex);
    auto found = objects.find(handle);
    auto* object = found == objects.end() ? nullptr : std::any_cast<std::shared_ptr<T>>(&found->second);
    if (!object) fail(CUDA_ERROR_INVALID_HANDLE, "the handle ", hex(handle), " is stale or of another kind");
    return *object;
  }

  template <class T>
  void remove(Handle handle) {
    auto object = get<T>(handle);
    std::lock_guard lock(mutex);
    objects.erase(handle);
  }

 private:
  std::mutex mutex;
  std::map<Handle, std::any> objects;
  Handle last = 0x1000;
};

inline Handles& handles = *new Handles;

struct Stream {};

struct Event {
  std::atomic<u64> mark = 0;
};

// The handles 0 to 2 name default streams, which belong to the thread's context.
inline void check_stream(Handle stream) {
  if (stream > 2) handles.get<Stream>(stream);
  else if (context_stack.empty()) fail(CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
}

// An entry point that only adds work to a stream.
template <class F>
Result enqueued(Handle stream, F make_work, const char* name = __builtin_FUNCTION()) {
  return guarded(Needs::Device, [&] { check_stream(stream), queue().submit(make_work()); }, name);
}

Work copying(u64 target, u64 source, u64 size);
Work uploading(u64 target, const void* source, u64 size);
Work filling(u64 target, u32 pattern, u32 pattern_size, u64 count);
Work launching(Handle function, Extent grid, Extent block, u32 shared_bytes, void** arguments, void** extra);
