#include "instructions/syntax.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "arch.h"

namespace {

struct Token {
  std::string text;
  int line;
};

bool is_word(char c) { return std::isalnum(u8(c)) || c == '_' || c == '$' || c == '%' || c == '.'; }

// An opcode keeps its modifiers, while directives such as .reg.b32 come apart.
std::vector<Token> tokenize(const std::string& text) {
  std::vector<Token> tokens;
  auto past = [&](const char* mark, size_t from) {
    return std::min(text.find(mark, from), text.size()) + std::strlen(mark);
  };
  int line = 1;
  for (size_t at = 0, end; at < text.size(); at = end) {
    auto starts = [&](size_t where, const char* mark) { return !text.compare(where, std::strlen(mark), mark); };
    bool is_comment = starts(at, "//") || starts(at, "/*");
    end = at + 1;
    if (is_comment) end = past(text[at + 1] == '/' ? "\n" : "*/", at + 2);
    if (text[at] == '"') end = past("\"", at + 1);
    while (is_word(text[at]) && end < text.size() && !(text[at] == '.' && text[end] == '.')) {
      if (!is_word(text[end]) && !starts(end, "::")) break;
      end += is_word(text[end]) ? 1 : 2;
    }
    end = std::min(end, text.size());
    if (!is_comment && !std::isspace(u8(text[at]))) tokens.push_back({text.substr(at, end - at), line});
    line += std::count(text.begin() + at, text.begin() + end, '\n');
  }
  tokens.push_back({"", line});
  return tokens;
}

class Parser {
 public:
  explicit Parser(const std::string& text) : tokens(tokenize(text)) {}

  Source module() {
    Source source;
    if (peek() != ".version") reject("only PTX text can be loaded, and it starts with .version");
    while (!peek().empty()) {
      if (skip_annotation() || accept(".visible") || accept(".extern") || accept(".weak")) continue;
      if (accept(".version")) {
        version(source);
      } else if (accept(".address_size")) {
        expect("64");
      } else if (accept(".target")) {
        target(source);
      } else if (peek() == ".entry" || peek() == ".func") {
        function(source);
      } else {
        source.variables.push_back(declarator(specifiers()));
        expect(";");
      }
    }
    return source;
  }

 private:
  std::vector<Token> tokens;
  size_t at = 0;

  const std::string& peek() const { return tokens[at].text; }
  bool accept(const char* text) { return peek() == text && ++at; }

  [[noreturn]] void reject(const std::string& why) const {
    fail(CUDA_ERROR_INVALID_PTX, "PTX line ", tokens[at].line, ", at '", peek(), "': ", why);
  }

  const std::string& next() {
    if (peek().empty()) reject("the text ends early");
    return tokens[at++].text;
  }

  void expect(const char* text) {
    if (!accept(text)) reject(join("expected '", text, "'"));
  }

  void version(Source& source) {
    int major = 0, minor = 0;
    if (std::sscanf(peek().c_str(), "%d.%d", &major, &minor) != 2) reject("expected a version");
    source.version = major * 10 + minor;
    if (source.version > newest_ptx())
      fail(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the PTX has version ", peek(), ", and this driver knows up to ",
           newest_ptx() / 10, ".", newest_ptx() % 10);
    next();
  }

  void target(Source& source) {
    if (!peek().starts_with("sm_")) reject("expected a target");
    source.target = std::atoi(peek().c_str() + 3);
    source.is_target_specific = peek().ends_with('a');
    if (source.is_target_specific ? source.target != arch().number : source.target > arch().number)
      reject(join("a device of sm_", arch().number, " cannot run this target"));
    if (source.target == 90 && source.version < (source.is_target_specific ? 80 : 78))
      reject("the PTX version is too old for this target");
    do next();
    while (accept(","));
  }

  bool skip_annotation() {
    if (int line = tokens[at].line; accept(".loc") || accept(".file")) {
      while (tokens[at].line == line && !peek().empty()) next();
    } else if (accept(".pragma")) {
      while (next() != ";") {}
    } else if (accept(".section")) {
      while (next() != "}") {}
    } else {
      return false;
    }
    return true;
  }

  Argument number() {
    bool is_negative = accept("-");
    const char *text = peek().c_str(), form = text[0] == '0' ? std::tolower(text[1]) : 0;
    char* end;
    Argument result;
    if (form == 'f' || form == 'd') {
      result.kind = form == 'f' ? Argument::Single : Argument::Double;
      result.value = std::strtoull(text + 2, &end, 16) ^ u64(is_negative) << (form == 'f' ? 31 : 63);
    } else if (std::strchr(text, '.')) {
      result.kind = Argument::Double;
      result.value = std::bit_cast<u64>(std::strtod(text, &end) * (is_negative ? -1 : 1));
    } else {
      result.kind = Argument::Integer;
      result.value = std::strtoull(text, &end, 0) * (is_negative ? -1 : 1);
    }
    if (end == text || (*end && std::strcmp(end, "U"))) reject("expected a number");
    next();
    return result;
  }

  Argument argument() {
    Argument result;
    if (accept("[")) {
      result = argument();
      result.is_address = true;
      if (accept(",")) result.items = argument().parts();
      expect("]");
    } else if (peek() == "{" || peek() == "(") {
      const char* close = next() == "{" ? "}" : ")";
      result.kind = Argument::List;
      for (; !accept(close); accept(",")) result.items.push_back(argument());
    } else if (peek() == "-" || std::isdigit(u8(peek()[0]))) {
      result = number();
    } else {
      result.is_negated = accept("!");
      result.name = next();
      if (accept("+") || peek() == "-") result.value = number().value;
      if (accept("|")) return {.kind = Argument::List, .items = {result, argument()}};
    }
    return result;
  }

  Variable specifiers() {
    Variable variable;
    auto space = peek()[0] == '.' ? space_named(peek().substr(1)) : std::nullopt;
    if (!space) reject("unknown directive");
    variable.space = *space;
    for (next(); peek()[0] == '.';) {
      if (accept(".align")) {
        variable.alignment = number().value;
      } else if (accept(".ptr")) {  // What follows describes the memory that is pointed to.
        while (peek()[0] == '.' || std::isdigit(u8(peek()[0]))) next();
      } else if (auto type = type_named(peek().substr(1))) {
        variable.type = *type;
        next();
      } else {
        reject("unknown specifier");
      }
    }
    variable.bytes = variable.type.width() / 8;
    variable.alignment = std::max(variable.alignment, variable.bytes);
    return variable;
  }

  Variable declarator(Variable variable) {
    variable.name = next();
    if (accept("<")) variable.family = number().value, expect(">");
    for (; accept("["); expect("]")) variable.bytes *= peek() == "]" ? 0 : number().value;
    if (!accept("=")) return variable;
    bool is_list = accept("{");
    do {
      u64 bits = number().bits_as(variable.type);
      for (u32 bit = 0; bit < variable.type.width(); bit += 8) variable.initial.push_back(bits >> bit);
    } while (is_list && accept(","));
    if (is_list) expect("}");
    variable.bytes = std::max<u64>(variable.bytes, variable.initial.size());
    return variable;
  }

  std::vector<Variable> parameters() {
    std::vector<Variable> list;
    if (accept("("))
      for (; !accept(")"); accept(",")) list.push_back(declarator(specifiers()));
    return list;
  }

  Extent extent() {
    Extent result{u32(number().value), 1, 1};
    for (int axis = 1; axis < 3 && accept(","); axis++) result[axis] = number().value;
    return result;
  }

  void function(Source& source) {
    Function parsed{.is_kernel = next() == ".entry", .results = parameters()};
    std::string name = next();
    parsed.parameters = parameters();
    while (peek()[0] == '.') {
      if (accept(".maxntid")) parsed.largest_block = extent();
      else if (accept(".reqntid")) parsed.required_block = extent();
      else if (accept(".minnctapersm") || accept(".maxnreg")) number();
      else if (!accept(".noreturn") && !skip_annotation()) reject("unknown directive");
    }
    if (!accept(";")) block(parsed.body);
    if (source.functions[name].body.empty()) source.functions[name] = std::move(parsed);
  }

  void block(std::vector<Statement>& body) {
    expect("{");
    body.push_back({Statement::Open, tokens[at].line});
    while (peek() != "}") {
      if (peek() == "{") block(body);
      else if (!skip_annotation()) statement(body);
    }
    body.push_back({Statement::Close, tokens[at++].line});
  }

  void statement(std::vector<Statement>& body) {
    Statement parsed{Statement::Instruction, tokens[at].line};
    if (peek()[0] == '.') {
      Variable common = specifiers();
      do body.push_back({.kind = Statement::Declaration, .line = parsed.line, .variable = declarator(common)});
      while (accept(","));
      return expect(";");
    }
    if (accept("@")) parsed.guard = argument();
    parsed.name = next();
    if (accept(":")) parsed.kind = Statement::Label;
    else
      for (; !accept(";"); accept(",")) parsed.arguments.push_back(argument());
    body.push_back(std::move(parsed));
  }
};

}  // namespace

u64 Argument::bits_as(Type type) const {
  if (kind == Double && type.width() == 32) return std::bit_cast<u32>(float(std::bit_cast<double>(value)));
  if (kind == Single && type == F64) return std::bit_cast<u64>(double(std::bit_cast<float>(u32(value))));
  return type == PREDICATE ? value != 0 : value;
}

std::optional<Type> type_named(const std::string& name) {
  static const auto& types = *new auto([] {
    std::map<std::string, Type> all = {
        {"pred", PREDICATE},          {"f16", {Type::Float, 16}},        {"f16x2", {Type::Float, 16, 2}}, {"f32", F32},
        {"bf16", {Type::BFloat, 16}}, {"bf16x2", {Type::BFloat, 16, 2}}, {"tf32", {Type::TFloat, 32}},    {"f64", F64}};
    all["e4m3"] = E4M3;
    for (u32 bits : {8, 16, 32, 64})
      for (auto kind : {Type::Bits, Type::Unsigned, Type::Signed}) all[join("bus"[kind], bits)] = {kind, bits};
    return all;
  }());
  auto found = types.find(name);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Space> space_named(const std::string& name) {
  if (name == "global" || name == "const") return Space::Global;
  if (name == "shared" || name == "shared::cta" || name == "shared::cluster") return Space::Shared;
  if (name == "param" || name == "param::entry" || name == "param::func") return Space::Param;
  if (name == "local") return Space::Local;
  if (name == "reg") return Space::Register;
  return std::nullopt;
}

Source parse(const std::string& text) { return Parser(text).module(); }
