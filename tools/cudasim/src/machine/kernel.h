// A kernel, decoded into steps that each act on all lanes of a warp.
#pragma once

#include <atomic>

#include "instructions/syntax.h"
#include "machine/memory.h"

constexpr int LANES = 32;
using Mask = u32;  // One bit per lane.
constexpr Mask ALL_LANES = ~0u;

// A register's offset in its warp's register file. It has 32 lanes of 64 bits, or of 32 bits for any narrower type.
// Constants and special registers have slots too, so a step knows only one kind of operand.
using Slot = u32;
constexpr Slot NO_SLOT = 0;

enum Special { TID = 1, NTID = 4, CTAID = 7, NCTAID = 10, LANEID = 13, WARPID, CARRY, SPECIAL_COUNT };
constexpr Slot special_slot(int special) { return special * LANES * sizeof(u32); }

struct Warp;
struct Step;
using Handler = void (*)(Warp&, const Step&, Mask);

enum class Flow : u8 {
  Next,
  Rounded,   // Runs under the rounding mode in `detail`.
  Together,  // Waits until the lanes named by `members` have all arrived.
  Branch,    // To the step in `detail`.
  Barrier,
  Exit,
};

// One PTX instruction becomes one or a few steps.
struct Step {
  Handler run = nullptr;
  Flow flow = Flow::Next;
  u8 instructions = 0, flops = 0;  // What it adds to the counters: per warp, and per lane.
  bool is_synchronised = false;    // An access that may meet another thread's without a barrier between them.
  Space space = Space::Generic;
  Slot guard = NO_SLOT, members = NO_SLOT;
  Mask guard_flip = 0;
  u32 detail = 0;
  std::array<Slot, 14> slots{};  // Results first.
  s64 offset = 0;                // Of an address.
  int line = 0;
};

// A shared, local or parameter variable. Each has an address range of its own, so an overrun lands in no other.
struct Window {
  static constexpr u64 SPACING = 1 << 20;
  std::string name;
  u64 offset, bytes;
};

struct Layout {
  std::vector<Window> windows;
  u64 bytes = 0;

  // Returns the variable's address.
  u64 add(const Variable& variable) {
    u64 offset = (bytes + variable.alignment - 1) / variable.alignment * variable.alignment;
    windows.push_back({variable.name, offset, variable.bytes});
    bytes = offset + variable.bytes;
    return windows.size() * Window::SPACING;
  }
};

struct Module;

struct Kernel {
  std::string name;
  const Module* module;
  std::vector<Step> steps;
  std::map<std::pair<u64, bool>, Slot> constants;  // By value, and by whether it has 64 bits.
  u32 register_bytes = special_slot(SPECIAL_COUNT);
  Layout parameters, local, shared{{{"dynamic shared memory", 0, 0}}};
  std::optional<Extent> largest_block, required_block;
  std::optional<u64> dynamic_shared_limit;
  bool computes_floats = false, has_fences = false;
};

struct Module {
  std::string text;
  std::map<std::string, Held> globals;
  std::map<std::string, Kernel> kernels;
  std::atomic<bool> is_unloaded = false;

  explicit Module(const char* ptx);
  ~Module();
  std::string quote(int line) const;
};
