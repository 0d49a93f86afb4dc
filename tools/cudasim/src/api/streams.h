// Streams, the operations that they run or capture, and the rules of a capture.
#pragma once

#include <optional>
#include <thread>

#include "api/api.h"
#include "machine/launch.h"

struct Event {
  std::atomic<u64> mark = 0;
};

// Memory that an operation names. A graph does not keep it alive.
struct Reference {
  std::weak_ptr<Allocation> allocation;
  u64 address;

  bool is_freed() const {
    Held held = allocation.lock();
    return !held || held->is_released;
  }
};

// A kernel, a copy, a fill, a host function or the record of an event.
struct Operation {
  Work work;
  std::shared_ptr<const Launch> launch;
  std::shared_ptr<Event> event;
  std::vector<Reference> references;
  bool is_pageable = false, is_on_host = false;
};

// Its operations run in the order of their creation, which puts each after its dependencies.
struct Graph {
  std::vector<Operation> operations;
};

struct Capture {
  enum Mode { Global, ThreadLocal, Relaxed } mode;
  std::thread::id thread;
  Graph graph;
  bool is_invalidated = false;
};

struct Stream {
  bool is_blocking;                // It and the legacy stream wait for each other.
  std::atomic<u64> mark = 0;       // Of its last work in the queue.
  std::optional<Capture> capture;  // Only capture.cpp touches it, under its lock.
  // Of the kernels that a dependent launch could overlap now.
  std::atomic<std::shared_ptr<Overlap>> overlap;

  void submit(Work work, bool is_device_work = true) { advance(queue().submit(std::move(work), is_device_work)); }
  void end_overlap() { overlap.store(nullptr); }

  void advance(u64 later) {
    for (u64 seen = mark; seen < later && !mark.compare_exchange_weak(seen, later);) {}
  }
};

std::shared_ptr<Stream> stream_of(Handle handle);
void enqueue(Stream& stream, Operation operation);
void synchronize(Stream& stream);

// An entry point that only adds an operation to a stream.
template <class F>
Result enqueued(Handle handle, F make_operation, const char* name = __builtin_FUNCTION()) {
  auto add = [&] {
    auto stream = stream_of(handle);
    enqueue(*stream, make_operation());
  };
  return guarded(Needs::Device, add, name);
}

Operation copying(u64 target, u64 source, u64 size);
Operation uploading(u64 target, const void* source, u64 size);
Operation filling(u64 target, u32 pattern, u32 pattern_size, u64 count);
Operation launching(Handle function, Extent grid, Extent block, u32 shared_bytes, void** arguments, void** extra,
                    bool is_dependent = false);

// Takes the operation if the stream is capturing.
bool capture(Stream& stream, Operation& operation);
void abandon_capture(Stream& stream);

// Each of these fails if a capture forbids the call, and invalidates that capture.
void forbid_if_capturing(Stream& stream);
void forbid_unsafe_call();    // One that allocates, frees or waits: a replay would not repeat it.
void forbid_legacy_stream();  // It would wait for each blocking stream.
void forbid_any_capture();
