// Executes Intel's AMX instructions on a CPU that lacks them, in a handler for SIGILL.
//
// The library stands in for the C library's arch_prctl. If Linux refuses a request for the tiles, it installs the
// handler and grants the request. Whatever a real CPU would answer with a fault ends the process with a message.

#define _GNU_SOURCE
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>
#include <xmmintrin.h>

enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
enum { TILES = 8, ROWS = 16, WORDS = 16, ROW_BYTES = 4 * WORDS };
enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };
enum { FLUSH_SUBNORMALS = 0x9FC0 };  // An MXCSR that also rounds to nearest, and masks every exception.

typedef struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
} Config;

typedef union {
  uint32_t words[ROWS][WORDS];
  float floats[ROWS][WORDS];
} Tile;

typedef struct {
  int length, opcode, prefix;
  int reg, rm, vvvv;
  bool has_memory, has_sib;
  char *base;      // With the displacement.
  int64_t scaled;  // The index times its scale, which a tile's load and store take as their stride.
} Instruction;

static _Thread_local Config config;
static _Thread_local Tile tiles[TILES];
static struct sigaction previous;

_Atomic uint64_t amxsim_products;

static void require(bool holds, const char *fault) {
  if (holds) return;
  fprintf(stderr, "amxsim: %s\n", fault);
  abort();
}

static int64_t general(const greg_t *registers, int number) {
  static const int places[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                               REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  return registers[places[number]];
}

// Every tile instruction has a three-byte VEX prefix for the map 0F38, with W and L clear.
static bool decode(const greg_t *registers, Instruction *found) {
  const uint8_t *code = (const uint8_t *)registers[REG_RIP];
  if (code[0] != 0xC4 || (code[1] & 0x1F) != 2 || (code[2] & 0x84)) return false;
  int high = ~code[1] >> 5, mode = code[4] >> 6, base = code[4] & 7;
  *found = (Instruction){.length = 5, .opcode = code[3], .prefix = code[2] & 3, .vvvv = ~code[2] >> 3 & 15};
  found->reg = (code[4] >> 3 & 7) | (high & 4) << 1;
  found->rm = base | (high & 1) << 3;
  found->has_memory = mode != 3;
  if (!found->has_memory) return true;
  found->has_sib = base == 4;
  if (found->has_sib) {
    int sib = code[found->length++], index = (sib >> 3 & 7) | (high & 2) << 2;
    found->scaled = index == 4 ? 0 : general(registers, index) * (1 << (sib >> 6));
    base = sib & 7;
  }
  bool has_base = mode != 0 || base != 5;
  int32_t displacement = 0;
  if (mode == 1) displacement = (int8_t)code[found->length++];
  if (mode == 2 || !has_base) {
    memcpy(&displacement, code + found->length, 4);
    found->length += 4;
  }
  int64_t without_base = found->has_sib ? 0 : registers[REG_RIP] + found->length;
  found->base = (char *)(has_base ? general(registers, base | (high & 1) << 3) : without_base) + displacement;
  return true;
}

static void configure(const Config *given) {
  static const Config released;
  require(given->palette <= 1, "ldtilecfg names an unknown palette");
  config = given->palette ? *given : released;
  require(!memcmp(config.reserved, released.reserved, sizeof config.reserved), "ldtilecfg sets a reserved byte");
  require(!config.start_row, "ldtilecfg sets a start row");
  for (int number = 0; number < 16; number++) {
    int rows = config.rows[number], bytes = config.bytes[number];
    require(number < TILES ? rows <= ROWS && bytes <= ROW_BYTES : !rows, "ldtilecfg makes a tile too large");
    require(!rows == !bytes, "ldtilecfg gives a tile only rows or only columns");
  }
  memset(tiles, 0, sizeof tiles);
}

static Tile *tile(int number) {
  require(number < TILES && config.rows[number], "a tile is used that this thread has not configured");
  require(config.bytes[number] % 4 == 0, "a tile's rows are not made of words");
  return &tiles[number];
}

static void move(const Instruction *given, bool is_load) {
  require(given->has_sib, "a tile's load or store has no SIB byte");
  Tile *own = tile(given->reg);
  if (is_load) memset(own, 0, sizeof *own);
  for (int row = 0; row < config.rows[given->reg]; row++) {
    void *memory = given->base + row * given->scaled, *line = own->words[row];
    memcpy(is_load ? line : memory, is_load ? memory : line, config.bytes[given->reg]);
  }
}

static float half(uint32_t word, int which) {
  uint32_t bits = which ? word & 0xFFFF0000 : word << 16;
  float number;
  memcpy(&number, &bits, 4);
  return number;
}

// The even and the odd products each have a sum of their own. Both then join the total.
static void add_bfloat16(float *totals, const uint32_t *left, const Tile *right, int depth) {
  float sums[2][WORDS] = {0};
  for (int step = 0; step < depth; step++)
    for (int which = 0; which < 2; which++)
      for (int column = 0; column < WORDS; column++)
        sums[which][column] += half(left[step], which) * half(right->words[step][column], which);
  for (int column = 0; column < WORDS; column++) totals[column] += sums[0][column] + sums[1][column];
}

static int byte(uint32_t word, int which, bool is_signed) {
  return is_signed ? (int8_t)(word >> 8 * which) : (uint8_t)(word >> 8 * which);
}

static void add_bytes(uint32_t *totals, const uint32_t *left, const Tile *right, int depth, int prefix) {
  for (int step = 0; step < depth; step++)
    for (int which = 0; which < 4; which++)
      for (int column = 0; column < WORDS; column++)
        totals[column] += byte(left[step], which, prefix & 2) * byte(right->words[step][column], which, prefix & 1);
}

static void multiply(const Instruction *given, bool is_float) {
  int c = given->reg, a = given->rm, b = given->vvvv;
  require(!given->has_memory && c != a && c != b && a != b, "a product needs three different tiles");
  Tile *totals = tile(c), *left = tile(a), *right = tile(b);
  int depth = config.rows[b];
  bool fits = config.rows[c] == config.rows[a] && config.bytes[c] == config.bytes[b] && config.bytes[a] == 4 * depth;
  require(fits, "the shapes of a product's tiles do not fit");
  for (int row = 0; row < config.rows[c]; row++) {
    if (is_float)
      add_bfloat16(totals->floats[row], left->words[row], right, depth);
    else
      add_bytes(totals->words[row], left->words[row], right, depth, given->prefix);
  }
  amxsim_products++;
}

static bool execute(const Instruction *given) {
  switch (given->opcode << 2 | given->prefix) {
    case 0x49 << 2 | NO_PREFIX:  // ldtilecfg and tilerelease
      configure(given->has_memory ? (const Config *)(given->base + given->scaled) : &(Config){0});
      return true;
    case 0x49 << 2 | PREFIX_F2:  // tilezero
      memset(tile(given->reg), 0, sizeof(Tile));
      return true;
    case 0x4B << 2 | PREFIX_F2:  // tileloadd
    case 0x4B << 2 | PREFIX_66:  // tileloaddt1
    case 0x4B << 2 | PREFIX_F3:  // tilestored
      move(given, given->prefix != PREFIX_F3);
      return true;
    case 0x5C << 2 | PREFIX_F3:                          // tdpbf16ps
    case 0x5E << 2 | NO_PREFIX ... 0x5E << 2 | PREFIX_F2:  // tdpbuud, tdpbusd, tdpbsud and tdpbssd
      multiply(given, given->opcode == 0x5C);
      return true;
  }
  return false;
}

// A signal costs more than an instruction, so it serves a whole run of them.
static void handle(int signal, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs, first = registers[REG_RIP];
  _mm_setcsr(FLUSH_SUBNORMALS);  // The return from the handler restores the program's own.
  for (Instruction next; decode(registers, &next) && execute(&next);) registers[REG_RIP] += next.length;
  if (registers[REG_RIP] == first) sigaction(SIGILL, &previous, NULL);
}

int arch_prctl(int code, unsigned long argument) {
  int result = syscall(SYS_arch_prctl, code, argument);
  if (result == 0 || code != REQUEST_PERMISSION || argument != TILE_DATA) return result;
  struct sigaction found;
  result = sigaction(SIGILL, &(struct sigaction){.sa_sigaction = handle, .sa_flags = SA_SIGINFO}, &found);
  if (found.sa_sigaction != handle) previous = found;
  return result;
}
