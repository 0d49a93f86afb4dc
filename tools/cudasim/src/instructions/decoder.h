// Turns the statements of one kernel into steps. Each family of instructions has a file of its own.
#pragma once

#include <functional>

#include "machine/warp.h"

class Decoder {
 public:
  Decoder(const Source& source, Kernel& kernel);
  void decode_kernel(const Function& function);

  Kernel& kernel;
  std::string opcode;

  // Each modifier must be taken by someone: one that is left over makes the instruction unknown.
  bool has(const std::string& modifier) const;
  bool take(const std::string& modifier);
  std::string take_any(std::initializer_list<const char*> choices);
  void take_prefixed(const char* prefix);
  Type take_type();
  Type peek_type() const;
  Space take_space();
  std::optional<int> take_rounding();
  // Rejects the instruction unless the module is for sm_90, or for sm_90a, and has at least this PTX version.
  void require_hopper(int version = 78, bool is_specific = false) const;
  [[noreturn]] void reject(const std::string& why = "this instruction is not implemented") const;

  size_t argument_count() const { return statement->arguments.size(); }
  const Argument& argument(size_t index) const;
  bool is_predicate(const Argument& a) { return a.kind == Argument::Name && look_up(a.name).type == PREDICATE; }
  // An operand, with a narrow integer extended to 32 bits.
  Slot in(const Argument& argument, Type type);
  Slot in(size_t index, Type type) { return in(argument(index), type); }
  // Where to put a result. If the register is wider than the type, the result is extended afterwards.
  Slot out(const Argument& argument, Type type);
  Slot out(size_t index, Type type) { return out(argument(index), type); }
  // A step that accesses memory at an argument; the address is put last among its slots.
  Step& emit_access(Handler run, std::vector<Slot> slots, const Argument& address, Space space);

  // The address in an argument, with its offset.
  Slot address(const Argument& argument);

  Slot constant(u64 bits, Type type = U32);
  Slot temporary(Type type = U32);
  Step& emit(Handler run, const std::vector<Slot>& slots);
  // A step that all lanes of the warp take together.
  Step& emit_aligned(Handler run, const std::vector<Slot>& slots);
  void extend(Slot to, Type to_type, Slot from, Type from_type);

  // Applies a function of scalars in every lane.
  template <class F, class... Slots>
  Step& apply(F function, Slot result, Slots... operands) {
    return emit(lanewise(function), {result, operands...});
  }

  template <class F, class... Slots>
  Slot compute(F function, Slots... operands) {
    Slot result = temporary(sizeof(typename Signature<F>::Result) == 8 ? U64 : U32);
    apply(function, result, operands...);
    return result;
  }

 private:
  struct Symbol {
    Space space;
    Type type;
    u64 place;  // A register's slot, or a variable's address.
  };

  struct Scope {
    std::map<std::string, Symbol> symbols;
    std::map<std::string, Variable> families;
    std::map<std::string, u32> labels;
    std::vector<std::pair<u32, std::string>> branches;
  };

  const Source& source;
  const Statement* statement = nullptr;
  std::vector<std::string> modifiers;
  std::vector<Scope> scopes;
  std::vector<std::string> callers;
  std::vector<Slot> temporaries[2];  // Narrow and wide.
  size_t temporaries_used[2] = {};
  std::vector<std::function<void()>> afterwards;
  u64 lowest_static_shared = SHARED_SPAN;
  Step blank;  // With the current instruction's line and guard.

  Slot new_slot(Type type);
  Symbol define(const Variable& variable);
  Symbol look_up(const std::string& name);
  void decode_body(const std::vector<Statement>& body);
  void decode_instruction();
  bool decode_control();
  void branch(const std::string& label);
  void inline_call();
  void close_scope();
};

// Each returns whether the opcode is one of its own.
bool decode_access(Decoder&);
bool decode_barrier(Decoder&);
bool decode_bulk_copy(Decoder&);
bool decode_collective(Decoder&);
bool decode_comparison(Decoder&);
bool decode_conversion(Decoder&);
bool decode_float(Decoder&);
bool decode_group_product(Decoder&);
bool decode_integer(Decoder&);
bool decode_matrix(Decoder&);

// Sets `touches_sums` in the steps of a kernel that is otherwise complete.
void find_uses_of_sums(Kernel&);

// Calls `body` with a zero of the C++ type that computes for the PTX type.
template <class F>
void with_integer(Type type, F body) {
  if (type.kind == Type::Signed) type.bits == 64 ? body(s64()) : body(s32());
  else type.width() == 64 ? body(u64()) : body(u32());
}

template <class F>
void with_bits(Type type, F body) {
  type.width() == 64 ? body(u64()) : body(u32());
}

template <class F>
void with_float(Type type, F body) {
  type.bits == 64 ? body(double()) : body(float());
}
