#include "api/queue.h"

#include <cstdio>
#include <thread>

#include "log.h"

namespace {

thread_local bool is_device_thread = false;

[[noreturn]] void abort_with(const Error& error) {
  if (fault_descriptor >= 0) dprintf(fault_descriptor, "\ncudasim: %s\n", error.message.c_str());
  std::abort();
}

}  // namespace

void print(const Error& error) {
  if (!error.message.empty()) std::fprintf(stderr, "cudasim: %s\n", error.message.c_str());
}

Queue::Queue() { std::thread(&Queue::serve, this).detach(); }

bool Queue::is_inside() { return is_device_thread; }

u64 Queue::submit(Work work, bool is_device_work) {
  std::lock_guard lock(mutex);
  pending.push_back(std::move(work));
  submitted++;
  if (is_device_work) unawaited.push_back(submitted);
  changed.notify_all();
  return submitted;
}

u64 Queue::mark() {
  std::lock_guard lock(mutex);
  return submitted;
}

bool Queue::has_reached(u64 mark) {
  std::lock_guard lock(mutex);
  return done >= mark;
}

void Queue::wait(u64 mark) {
  std::unique_lock lock(mutex);
  changed.wait(lock, [&] { return done >= mark; });
  if (std::erase_if(unawaited, [&](u64 each) { return each <= mark; })) record("sync");
  if (fault) throw Error{fault, ""};
}

bool Queue::is_awaited(u64 mark) {
  std::lock_guard lock(mutex);
  return unawaited.empty() || unawaited.front() > mark;
}

void Queue::settle() {
  std::unique_lock lock(mutex);
  changed.wait(lock, [&] { return done == submitted; });
}

void Queue::check_health() {
  std::lock_guard lock(mutex);
  if (fault) throw Error{fault, ""};
}

void Queue::serve() {
  is_device_thread = true;
  for (std::unique_lock lock(mutex);; done++, changed.notify_all()) {
    changed.wait(lock, [&] { return !pending.empty(); });
    Work work = std::move(pending.front());
    pending.pop_front();
    Result outcome = fault;
    lock.unlock();
    try {
      if (!outcome) work();
    } catch (const Error& error) {
      print(error);
      // A program can do nothing more with the device, and IREE may then hang as it shuts down.
      if (!setting("CUDASIM_SURVIVE", 0)) abort_with(error);
      outcome = error.code;
    }
    work = nullptr;
    lock.lock();
    fault = outcome;
  }
}
