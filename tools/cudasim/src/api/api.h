// What the entry points share: error handling, contexts and handles.
#pragma once

#include <algorithm>
#include <any>
#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "api/queue.h"

#define API extern "C" [[gnu::visibility("default")]] Result

using Handle = u64;

enum class Driver { Unused, Ready, Forked };
inline std::atomic<Driver> driver_state = Driver::Unused;
inline thread_local std::vector<Handle> context_stack;

constexpr Handle FIRST_CONTEXT = 0xc0;  // Each device has one context, and their handles follow each other.

inline const int DEVICE_COUNT = setting("CUDASIM_DEVICES", 1);  // They share one memory and one queue.
inline auto& context_references = *new std::vector<std::atomic<int>>(DEVICE_COUNT);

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
    if (needs >= Needs::Driver && driver_state != Driver::Ready)
      fail(CUDA_ERROR_NOT_INITIALIZED, "cuInit was not called, or was called before a fork");
    if (needs >= Needs::Driver && Queue::is_inside()) fail(CUDA_ERROR_NOT_PERMITTED, "called from a host function");
    if (needs >= Needs::Device) queue().check_health();
    if (needs == Needs::Context && context_stack.empty())
      fail(CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
    if (needs == Needs::Context && !context_references[current_device()])
      fail(CUDA_ERROR_CONTEXT_IS_DESTROYED, "the last reference to the thread's context has been released");
    body();
    return CUDA_SUCCESS;
  } catch (const Error& error) {
    std::string_view symbol = name;
    if (!error.message.empty()) print({error.code, join(symbol.substr(0, symbol.find("_v")), ": ", error.message)});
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

template <class T>
Result destroy(Handle handle, const char* name = __builtin_FUNCTION()) {
  return guarded(Needs::Driver, [&] { handles.remove<T>(handle); }, name);
}
