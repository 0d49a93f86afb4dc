// A PTX module as it is written.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "common.h"

enum class Space { Generic, Global, Shared, Local, Param, Register };

struct Type {
  enum Kind { Bits, Unsigned, Signed, Float, BFloat, TFloat, Predicate } kind;
  u32 bits;       // Of one element.
  u32 count = 1;  // Two in a packed type such as f16x2.

  u32 width() const { return bits * count; }
  bool is_float() const { return kind == Float || kind == BFloat || kind == TFloat; }
  bool is_half() const { return is_float() && bits == 16; }
  bool operator==(const Type&) const = default;
};

constexpr Type U32{Type::Unsigned, 32}, U64{Type::Unsigned, 64}, F32{Type::Float, 32}, F64{Type::Float, 64};
constexpr Type PREDICATE{Type::Predicate, 1}, E4M3{Type::Float, 8};

struct Argument {
  // A List is written {a, b}, (a, b) or a|b. Brackets make a Name or an Integer an address.
  enum Kind { Name, Integer, Single, Double, List } kind = Name;
  std::string name;
  u64 value = 0;  // A number's bits, or the offset from a name.
  bool is_negated = false, is_address = false;
  std::vector<Argument> items;  // Of a list, or the coordinates in [map, {x, y}].

  u64 bits_as(Type type) const;
  std::vector<Argument> parts() const { return kind == List ? items : std::vector{*this}; }
};

struct Variable {
  std::string name;
  Space space = Space::Register;
  Type type = U32;
  u64 bytes = 0, alignment = 1;  // An array of unstated size has 0 bytes.
  u64 family = 0;                // The 10 in %r<10>.
  std::vector<u8> initial;
};

struct Statement {
  enum Kind { Instruction, Label, Declaration, Open, Close } kind;
  int line;
  std::string name;  // A label, or an opcode with its modifiers.
  std::optional<Argument> guard;
  std::vector<Argument> arguments;
  Variable variable;
};

using Extent = std::array<u32, 3>;
inline u64 volume(Extent extent) { return u64(extent[0]) * extent[1] * extent[2]; }

struct Function {
  bool is_kernel = false;
  std::vector<Variable> results, parameters;
  std::optional<Extent> largest_block, required_block;
  std::vector<Statement> body;  // Empty if the function is only declared.
};

struct Source {
  int version = 0, target = 0;     // As 86 for PTX 8.6, and 90 for sm_90.
  bool is_target_specific = false;  // The a of sm_90a.
  std::vector<Variable> variables;
  std::map<std::string, Function> functions;
};

std::optional<Type> type_named(const std::string& name);
std::optional<Space> space_named(const std::string& name);
Source parse(const std::string& text);
