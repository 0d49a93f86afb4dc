// The device's thread. It runs the work of all streams in the order of submission, while the host goes on.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "common.h"

using Work = std::function<void()>;

class Queue {
 public:
  Queue();
  // Returns the mark of the work.
  u64 submit(Work work, bool is_device_work = true);
  // The number of submissions so far. A wait for that number ends when they are all done.
  u64 mark();
  bool has_reached(u64 mark);
  void wait(u64 mark);
  // Whether some thread of the host has waited for the work up to the mark.
  bool is_awaited(u64 mark);
  // Waits for all work, without counting as a wait by the host.
  void settle();
  // If the process survives a fault, the device does no more work, and every call that needs it fails.
  void check_health();
  // Whether the caller is a host function.
  static bool is_inside();

 private:
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Work> pending;
  std::deque<u64> unawaited;  // The marks of device work that the host has not waited for yet.
  u64 submitted = 0, done = 0;
  Result fault = CUDA_SUCCESS;

  void serve();
};

// A second descriptor for the report of a fatal fault, since a test runner's capture of stderr dies with the process.
inline int fault_descriptor = -1;

void print(const Error& error);
