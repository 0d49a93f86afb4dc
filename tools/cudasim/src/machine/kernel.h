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
  Await,     // Runs again later if it sets the warp's `is_held_up`.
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
  bool is_move = false;            // It copies a register, or a part of one.
  bool touches_sums = false;       // One of its slots may hold the result of a wgmma.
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
  u64 address, offset, bytes;
};

struct Layout {
  std::vector<Window> windows;
  u64 bytes = 0;

  // Returns the variable's address, which lies `skew` bytes into its range.
  u64 add(const Variable& variable, u64 skew = 0) {
    u64 offset = (bytes + variable.alignment - 1) / variable.alignment * variable.alignment;
    windows.push_back({variable.name, (windows.size() + 1) * Window::SPACING + skew, offset, variable.bytes});
    bytes = offset + variable.bytes;
    return windows.back().address;
  }
};

// A matrix descriptor keeps only this much of a shared address, so shared variables differ in those bits too.
constexpr u64 SHARED_SPAN = 1 << 18;

// What a wgmma needs beyond the slots of its step.
struct GroupProduct {
  std::vector<Slot> sums;
  u32 columns;
  bool has_a_in_registers, has_half_sums, is_negated, transposes_a, transposes_b;
};

struct Module;

struct Kernel {
  std::string name;
  const Module* module;
  std::vector<Step> steps;
  std::map<std::pair<u64, bool>, Slot> constants;  // By value, and by whether it has 64 bits.
  u32 register_bytes = special_slot(SPECIAL_COUNT);
  Layout parameters, local, shared{{{"dynamic shared memory", Window::SPACING, 0, 0}}};
  std::vector<GroupProduct> products;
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

// A thread at an instruction.
struct Site {
  const Kernel* kernel;
  int line;
  Extent thread, block;

  [[noreturn]] void fault(Result code, const std::string& what) const {
    auto triple = [](Extent at) { return join("(", at[0], ", ", at[1], ", ", at[2], ")"); };
    fail(code, what, "; kernel ", kernel->name, ", ", kernel->module->quote(line), ", thread ", triple(thread),
         " of block ", triple(block));
  }
};
