#include "instructions/decoder.h"

#include <algorithm>
#include <cfenv>
#include <cstring>

namespace {

const char* const RETURN_LABEL = "(return)";

bool is_wide(Type type) { return type.width() == 64; }

void trap(Warp& warp, const Step& step, Mask mask) {
  warp.fault(step, first_lane(mask), CUDA_ERROR_LAUNCH_FAILED, "the kernel trapped, or an assertion failed");
}

}  // namespace

Module::Module(const char* ptx) : text(ptx) {
  Source source = parse(text);
  for (const Variable& variable : source.variables) {
    if (variable.space != Space::Global) continue;
    u8* data = (globals[variable.name] = allocate(variable.bytes, Place::Device))->data;
    std::memset(data, 0, variable.bytes);
    std::copy(variable.initial.begin(), variable.initial.end(), data);
  }
  for (const auto& [name, function] : source.functions)
    if (function.is_kernel) Decoder(source, kernels[name] = {name, this}).decode_kernel(function);
}

Module::~Module() {
  for (const auto& [name, allocation] : globals) release(allocation->base);
}

std::string Module::quote(int line) const {
  std::istringstream lines(text);
  std::string found;
  for (int number = 0; number < line; number++) std::getline(lines, found);
  std::replace(found.begin(), found.end(), '\t', ' ');
  return join("PTX line ", line, " `", found.erase(0, found.find_first_not_of(' ')), "`");
}

Decoder::Decoder(const Source& source, Kernel& kernel) : kernel(kernel), source(source), scopes(1) {
  auto& symbols = scopes[0].symbols;
  for (auto [name, first] : {std::pair{"%tid.", TID}, {"%ntid.", NTID}, {"%ctaid.", CTAID}, {"%nctaid.", NCTAID}})
    for (int axis = 0; axis < 3; axis++)
      symbols[join(name, "xyz"[axis])] = {Space::Register, U32, special_slot(first + axis)};
  symbols["%laneid"] = {Space::Register, U32, special_slot(LANEID)};
  symbols["%warpid"] = {Space::Register, U32, special_slot(WARPID)};
  symbols["WARP_SZ"] = {Space::Register, U32, constant(LANES)};
}

void Decoder::decode_kernel(const Function& function) {
  kernel.largest_block = function.largest_block;
  kernel.required_block = function.required_block;
  for (const Variable& each : function.parameters)
    scopes[0].symbols[each.name] = {Space::Param, each.type, kernel.parameters.add(each)};
  decode_body(function.body);
  kernel.steps.push_back({.flow = Flow::Exit});
  find_uses_of_sums(kernel);
  if (!scopes[0].branches.empty()) reject("there is no label " + scopes[0].branches[0].second);
  if (kernel.shared.bytes > 48 << 10) reject("the kernel has more than 48 KB of static shared memory");
  if (kernel.local.bytes > 512 << 10) reject("the kernel has more than 512 KB of local memory per thread");
}

void Decoder::decode_body(const std::vector<Statement>& body) {
  for (const Statement& each : body) {
    statement = &each;
    const Variable& variable = each.variable;
    if (each.kind == Statement::Instruction) decode_instruction();
    else if (each.kind == Statement::Label) scopes.back().labels[each.name] = kernel.steps.size();
    else if (each.kind == Statement::Open) scopes.emplace_back();
    else if (each.kind == Statement::Close) close_scope();
    else if (variable.family) scopes.back().families[variable.name] = variable;
    else scopes.back().symbols[variable.name] = define(variable);
  }
}

void Decoder::close_scope() {
  Scope closed = std::move(scopes.back());
  scopes.pop_back();
  for (const auto& [step, label] : closed.branches) {
    if (closed.labels.contains(label)) kernel.steps[step].detail = closed.labels[label];
    else scopes.back().branches.emplace_back(step, label);
  }
}

void Decoder::decode_instruction() {
  std::istringstream words(statement->name);
  std::getline(words, opcode, '.');
  modifiers.clear();
  for (std::string word; std::getline(words, word, '.');) modifiers.push_back(word);
  temporaries_used[0] = temporaries_used[1] = 0;
  blank = {.instructions = 1, .is_move = opcode == "mov", .line = statement->line};
  if (const auto& guard = statement->guard) {
    blank.guard = look_up(guard->name).place;
    blank.guard_flip = guard->is_negated ? ALL_LANES : 0;
  }
  bool is_known = decode_control() || decode_barrier(*this) || decode_bulk_copy(*this) || decode_access(*this) ||
                  decode_collective(*this) || decode_matrix(*this) || decode_group_product(*this) ||
                  decode_conversion(*this) || decode_comparison(*this) || decode_float(*this) || decode_integer(*this);
  if (!is_known) reject();
  if (!modifiers.empty()) reject("the modifier ." + modifiers[0] + " is not implemented here");
  for (const auto& finish : afterwards) finish();
  afterwards.clear();
}

bool Decoder::decode_control() {
  if (opcode == "bra" || opcode == "ret" || opcode == "exit" || opcode == "call") take("uni");
  if (opcode == "bra") {
    branch(argument(0).name);
  } else if (opcode == "ret" && !callers.empty()) {
    branch(RETURN_LABEL);
  } else if (opcode == "ret" || opcode == "exit") {
    emit(nullptr, {}).flow = Flow::Exit;
  } else if (opcode == "call") {
    inline_call();
  } else if (opcode == "trap") {
    emit(trap, {});
  } else if (opcode == "setmaxnreg") {  // Registers are not counted.
    require_hopper(80, true);
    take_any({"inc", "dec"}), take("sync"), take("aligned"), take("u32");
  } else {
    return false;
  }
  return true;
}

void Decoder::branch(const std::string& label) {
  scopes.back().branches.emplace_back(kernel.steps.size(), label);
  emit(nullptr, {}).flow = Flow::Branch;
}

// The callee's parameters and results become other names for the caller's variables.
void Decoder::inline_call() {
  if (!modifiers.empty()) reject();
  size_t named = argument(0).kind == Argument::List;
  const std::string& name = argument(named).name;
  if (name == "__assertfail") return void(emit(trap, {}));
  auto found = source.functions.find(name);
  if (found == source.functions.end() || found->second.body.empty()) reject("the module does not define " + name);
  if (std::ranges::count(callers, name)) reject("recursion is not implemented");
  Scope scope;
  auto bind = [&](const std::vector<Variable>& formals, size_t index) {
    if (!formals.empty() && formals.size() != argument(index).items.size()) reject("the arguments do not match");
    for (size_t i = 0; i < formals.size(); i++) scope.symbols[formals[i].name] = look_up(argument(index).items[i].name);
  };
  bind(found->second.results, 0);
  bind(found->second.parameters, named + 1);
  scopes.push_back(scope);
  callers.push_back(name);
  blank.guard_flip = ~blank.guard_flip;
  if (blank.guard) branch(RETURN_LABEL);
  decode_body(found->second.body);
  scopes.back().labels[RETURN_LABEL] = kernel.steps.size();
  callers.pop_back();
  close_scope();
}

Slot Decoder::new_slot(Type type) {
  return std::exchange(kernel.register_bytes, kernel.register_bytes + LANES * (is_wide(type) ? 8 : 4));
}

Decoder::Symbol Decoder::define(const Variable& variable) {
  switch (variable.space) {
    case Space::Register: return {Space::Register, variable.type, new_slot(variable.type)};
    case Space::Global: return {Space::Global, variable.type, kernel.module->globals.at(variable.name)->base};
    case Space::Shared:
      if (!variable.bytes) return {Space::Shared, variable.type, Window::SPACING};
      lowest_static_shared = (lowest_static_shared - variable.bytes) / variable.alignment * variable.alignment;
      return {Space::Shared, variable.type, kernel.shared.add(variable, lowest_static_shared)};
    default: return {Space::Local, variable.type, kernel.local.add(variable)};  // Also the parameters of a call.
  }
}

// Members of a register family, and the module's variables, get their place when they are first used.
Decoder::Symbol Decoder::look_up(const std::string& name) {
  size_t digits = name.find_last_not_of("0123456789") + 1;
  for (auto scope = scopes.rbegin(); scope != scopes.rend(); scope++) {
    if (auto found = scope->symbols.find(name); found != scope->symbols.end()) return found->second;
    auto family = scope->families.find(name.substr(0, digits));
    if (family != scope->families.end() && u64(std::atoll(name.c_str() + digits)) < family->second.family)
      return scope->symbols[name] = define(family->second);
  }
  for (const Variable& variable : source.variables)
    if (variable.name == name) return scopes[0].symbols[name] = define(variable);
  reject("'" + name + "' is not declared, or not implemented");
}

bool Decoder::has(const std::string& modifier) const { return std::ranges::count(modifiers, modifier); }

bool Decoder::take(const std::string& modifier) { return std::erase(modifiers, modifier); }

std::string Decoder::take_any(std::initializer_list<const char*> choices) {
  for (const char* choice : choices)
    if (take(choice)) return choice;
  return "";
}

void Decoder::take_prefixed(const char* prefix) {
  std::erase_if(modifiers, [&](const std::string& each) { return each.starts_with(prefix); });
}

Type Decoder::peek_type() const {
  for (const std::string& each : modifiers)
    if (auto type = type_named(each)) return *type;
  reject();
}

Type Decoder::take_type() {
  Type type = peek_type();
  modifiers.erase(std::ranges::find(modifiers, type, type_named));
  return type;
}

Space Decoder::take_space() {
  auto found = std::ranges::find_if(modifiers, [](const std::string& each) { return space_named(each).has_value(); });
  if (found == modifiers.end()) return Space::Generic;
  Space space = *space_named(*found);
  modifiers.erase(found);
  return space;
}

std::optional<int> Decoder::take_rounding() {
  for (auto [name, mode] : {std::pair{"rz", FE_TOWARDZERO}, {"rm", FE_DOWNWARD}, {"rp", FE_UPWARD}})
    if (take(name)) return mode;
  take("rn");
  return std::nullopt;
}

void Decoder::require_hopper(int version, bool is_specific) const {
  if (source.target < 90 || (is_specific && !source.is_target_specific))
    reject(is_specific ? "this instruction needs .target sm_90a" : "this instruction needs .target sm_90");
  if (source.version < version) reject(join("this instruction needs PTX ", version / 10, ".", version % 10));
}

void Decoder::reject(const std::string& why) const {
  fail(CUDA_ERROR_INVALID_PTX, "kernel ", kernel.name, ", ", kernel.module->quote(statement->line), ": ", why);
}

const Argument& Decoder::argument(size_t index) const {
  if (index >= argument_count()) reject("an operand is missing");
  return statement->arguments[index];
}

Slot Decoder::in(const Argument& argument, Type type) {
  if (argument.kind == Argument::List) return argument.items.size() == 1 ? in(argument.items[0], type) : (reject(), 0);
  Symbol symbol{Space::Register, type, argument.kind == Argument::Name ? 0 : constant(argument.bits_as(type), type)};
  if (argument.kind == Argument::Name) symbol = look_up(argument.name);
  if (symbol.space != Space::Register) return constant(symbol.place + argument.value, type);
  if (argument.kind == Argument::Name && argument.value) reject();
  if (argument.is_negated) return compute([](bool a) { return !a; }, Slot(symbol.place));
  bool is_narrow = type.bits < 32 && !type.is_float() && type != PREDICATE;
  if (!is_narrow && is_wide(type) == is_wide(symbol.type)) return symbol.place;
  Slot slot = symbol.place, result = temporary(type);
  if (is_wide(symbol.type) != is_wide(type)) extend(result, type, std::exchange(slot, result), symbol.type);
  if (is_narrow) extend(result, U32, slot, type);
  return result;
}

Slot Decoder::out(const Argument& argument, Type type) {
  if (argument.kind == Argument::List && argument.items.size() == 1) return out(argument.items[0], type);
  if (argument.name == "_") return temporary(type);
  Symbol symbol = look_up(argument.name);
  if (symbol.space != Space::Register || symbol.type.width() < type.width()) reject("the result does not fit");
  if (symbol.type.width() == type.width()) return symbol.place;
  Slot result = temporary(type);
  afterwards.push_back([=, this] { extend(symbol.place, symbol.type, result, type); });
  return result;
}

Step& Decoder::emit_access(Handler run, std::vector<Slot> slots, const Argument& address, Space space) {
  if (!address.is_address) reject("expected an address");
  Argument base = address;
  base.value = 0;
  if (Space own = base.kind == Argument::Name ? look_up(base.name).space : Space::Register; own != Space::Register)
    space = own;
  slots.push_back(in(base, U64));
  Step& step = emit(run, slots);
  step.space = space;
  step.offset = address.value;
  return step;
}

Slot Decoder::address(const Argument& argument) {
  if (!argument.is_address || argument.kind != Argument::Name) reject("expected an address");
  return compute([](u64 a, u64 b) { return a + b; }, in({.name = argument.name}, U64), constant(argument.value, U64));
}

Slot Decoder::constant(u64 bits, Type type) {
  Slot& slot = kernel.constants[{is_wide(type) ? bits : u32(bits), is_wide(type)}];
  return slot ? slot : slot = new_slot(type);
}

Slot Decoder::temporary(Type type) {
  auto& pool = temporaries[is_wide(type)];
  size_t index = temporaries_used[is_wide(type)]++;
  if (index == pool.size()) pool.push_back(new_slot(type));
  return pool[index];
}

Step& Decoder::emit(Handler run, const std::vector<Slot>& slots) {
  if (slots.size() > blank.slots.size()) reject();
  Step& step = kernel.steps.emplace_back(blank);
  blank.instructions = 0;
  step.run = run;
  std::ranges::copy(slots, step.slots.begin());
  return step;
}

Step& Decoder::emit_aligned(Handler run, const std::vector<Slot>& slots) {
  Step& step = emit(run, slots);
  step.flow = Flow::Together;
  step.members = constant(ALL_LANES);
  return step;
}

// Extends by the source's signedness, or truncates.
void Decoder::extend(Slot to, Type to_type, Slot from, Type from_type) {
  auto emit_for = [&]<class From>(From) {
    if (is_wide(to_type)) apply([](From a) { return u64(a); }, to, from);
    else apply([](From a) { return u32(a); }, to, from);
  };
  bool is_signed = from_type.kind == Type::Signed;
  switch (from_type.width()) {
    case 8: return is_signed ? emit_for(s8()) : emit_for(u8());
    case 16: return is_signed ? emit_for(s16()) : emit_for(u16());
    case 64: return emit_for(u64());
    default: return is_signed && is_wide(to_type) ? emit_for(s32()) : emit_for(u32());
  }
}
