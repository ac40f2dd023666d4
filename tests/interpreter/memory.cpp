// Loads, stores and atomics. Global memory is the host's own, and its bounds are not checked here.
#include <string.h>

#include "machine.h"

namespace interpreter {
namespace {

constexpr size_t kLocalBytes = 4096;  // for each thread

Pairs addresses(const Step& s, int i, Space space) {
  const Operand& operand = s.operand(i);
  const Words &low = s.part(i, 0), &uniform = s.warp.registers[operand.uniform];
  if (space != Space::global) {
    const uint32_t offset = uniform[0] + operand.value, scale = operand.scale;
    return by_lane([&](int l) -> uint64_t { return (low[l] * scale + offset) & 0xFFFFFF; });
  }
  uint64_t offset = operand.value + uniform[0];
  if (operand.uniform != kZeroRegister)
    offset += uint64_t{s.warp.registers[operand.uniform + 1][0]} << 32;
  const Words& high = operand.narrow ? s.warp.registers[kZeroRegister] : s.part(i, 1);
  return by_lane([&](int l) { return (uint64_t{high[l]} << 32 | low[l]) + offset; });
}

// Checks the access that operand i names and records it. Returns where it lies on the host.
Lanes<uint8_t*> locate(Step& s, int i, Space space, Use use) {
  const Pairs& at = s.access.addresses = addresses(s, i, space);
  s.access.space = space;
  s.access.use = use;
  const uint64_t bytes = s.instruction.bytes;
  if (s.active & lanes_where([&](int l) { return (at[l] & (bytes - 1)) != 0; }))
    fail("misaligned access");
  Lanes<uint8_t*> places{};
  if (space == Space::global) return bit_cast<Lanes<uint8_t*>>(at);
  if (space == Space::local) s.warp.local_memory.resize(kLanes * kLocalBytes);
  Block& block = *s.warp.block;
  for_lanes(s.active, [&](int l) {
    if (space == Space::shared) {
      if (at[l] < block.grid->shared_begin || at[l] + bytes > block.grid->shared_end)
        fail("out of bounds in shared memory");
      places[l] = &block.shared_memory[at[l]];
    } else if (space == Space::local) {
      places[l] = &s.warp.local_memory[l * kLocalBytes + at[l] % kLocalBytes];
    } else {
      places[l] = const_cast<uint8_t*>(s.constant(s.operand(i).bank, at[l], bytes));
    }
  });
  return places;
}

template <class T>
T read(const uint8_t* place) {
  T value;
  memcpy(&value, place, sizeof value);
  return value;
}

template <class T>
Words gather(const Lanes<uint8_t*>& places, Mask lanes, int offset = 0) {
  Words values{};
  for_lanes(lanes, [&](int l) { values[l] = read<T>(places[l] + offset); });
  return values;
}

void load(Step& s, Space space) {
  const Lanes<uint8_t*> places = locate(s, 1, space, Use::load);
  if (s.has(U8)) return s.set(0, gather<uint8_t>(places, s.active));
  if (s.has(S8)) return s.set(0, gather<int8_t>(places, s.active));
  if (s.has(U16)) return s.set(0, gather<uint16_t>(places, s.active));
  if (s.has(S16)) return s.set(0, gather<int16_t>(places, s.active));
  for (int part = 0; part < s.instruction.bytes / 4; ++part)
    s.set(0, gather<uint32_t>(places, s.active, 4 * part), part);
}

void load_constant(Step& s) {
  const Operand& source = s.operand(1);
  if (source.index != kZeroRegister) return load(s, Space::constant);
  // Every lane reads the same bytes, as they must for a uniform register.
  const int bytes = s.instruction.bytes;
  const uint32_t offset = source.value + s.warp.registers[source.uniform][0];
  const uint8_t* place = s.constant(source.bank, offset, bytes);
  if (s.has(U8)) return s.set(0, broadcast<uint32_t>(read<uint8_t>(place)));
  if (s.has(S8)) return s.set(0, broadcast<uint32_t>(read<int8_t>(place)));
  if (s.has(U16)) return s.set(0, broadcast<uint32_t>(read<uint16_t>(place)));
  if (s.has(S16)) return s.set(0, broadcast<uint32_t>(read<int16_t>(place)));
  for (int part = 0; part < bytes / 4; ++part)
    s.set(0, broadcast(read<uint32_t>(place + 4 * part)), part);
}

template <Space kSpace>
void load_from(Step& s) {
  load(s, kSpace);
}

template <Space kSpace>
void store_to(Step& s) {
  const Lanes<uint8_t*> places = locate(s, 0, kSpace, Use::store);
  const int bytes = s.instruction.bytes;
  for (int part = 0; 4 * part < bytes; ++part) {
    const uint32_t* values = s.part(1, part).values;
    if (bytes < 4) return for_lanes(s.active, [&](int l) { memcpy(places[l], values + l, bytes); });
    for_lanes(s.active, [&](int l) { memcpy(places[l] + 4 * part, values + l, 4); });
  }
}

// An operand of the access's own width.
Pairs value(const Step& s, int i) {
  if (s.instruction.bytes == 8) return s.pair(i);
  const Words words = s.word(i);
  return by_lane([&](int l) -> uint64_t { return words[l]; });
}

uint64_t combine(const Step& s, uint64_t old, uint64_t given) {
  const uint64_t sign = s.has(S32) ? uint64_t{1} << 31 : s.has(S64) ? uint64_t{1} << 63 : 0;
  if (s.has(MIN) || s.has(MAX)) return ((old ^ sign) < (given ^ sign)) == s.has(MIN) ? old : given;
  if (s.has(AND)) return old & given;
  if (s.has(OR)) return old | given;
  if (s.has(XOR)) return old ^ given;
  return s.has(EXCH) ? given : old + given;
}

template <Space kSpace, Use kUse>
void atomic(Step& s) {
  int address = 0;
  while (s.operand(address).kind != Kind::address) ++address;
  const Lanes<uint8_t*> places = locate(s, address, kSpace, kUse);
  const Pairs given = kUse == Use::tally ? broadcast<uint64_t>(1) : value(s, address + 1);
  Pairs old{};
  for_lanes(s.active, [&](int l) {
    memcpy(&old[l], places[l], s.instruction.bytes);
    const uint64_t result = combine(s, old[l], given[l]);
    memcpy(places[l], &result, s.instruction.bytes);
  });
  if (address == 0) return;
  if (s.instruction.bytes == 8) return s.set(address - 1, old);
  s.set(address - 1, by_lane([&](int l) -> uint32_t { return old[l]; }));
}

// A compare-and-swap that serves one lane for each bank. It says which lanes succeeded.
void spin(Step& s) {
  const Lanes<uint8_t*> places = locate(s, 1, Space::shared, Use::spin);
  const Pairs expected = value(s, 2), desired = value(s, 3);
  Mask banks = 0, won = 0;
  for_lanes(s.active, [&](int l) {
    const int bank = s.access.addresses[l] / 4 % 32;
    if (!holds(banks, bank) && !memcmp(places[l], &expected.values[l], s.instruction.bytes)) {
      memcpy(places[l], &desired.values[l], s.instruction.bytes);
      won |= kLaneBits[l];
    }
    banks |= kLaneBits[bank];
  });
  if (s.is_predicate(0)) return s.set_predicate(0, won);
  s.set(0, by_lane([&](int l) -> uint32_t { return holds(won, l); }));
  if (s.instruction.bytes == 8) s.set(0, Words{}, 1);
}

}  // namespace

#define SIZES "U8 S8 U16 S16 64 128"
// These only guide the caches, or order accesses, which happen one at a time here.
#define HINTS " E CONSTANT STRONG SM GPU SYS EF LU"
#define OPERATIONS "ADD MIN MAX AND OR XOR EXCH 64 S32 S64"

const Definitions kMemoryInstructions = {
    {"LDC", Pipe::constant, load_constant, SIZES},
    {"LDG", Pipe::memory, load_from<Space::global>, SIZES HINTS},
    {"LD", Pipe::memory, load_from<Space::global>, SIZES HINTS},
    {"LDS", Pipe::memory, load_from<Space::shared>, SIZES},
    {"LDL", Pipe::memory, load_from<Space::local>, SIZES " LU"},
    {"STG", Pipe::memory, store_to<Space::global>, SIZES HINTS},
    {"ST", Pipe::memory, store_to<Space::global>, SIZES HINTS},
    {"STS", Pipe::memory, store_to<Space::shared>, SIZES},
    {"STL", Pipe::memory, store_to<Space::local>, SIZES},
    {"ATOMG", Pipe::memory, atomic<Space::global, Use::atomic>, OPERATIONS HINTS},
    {"ATOM", Pipe::memory, atomic<Space::global, Use::atomic>, OPERATIONS HINTS},
    {"REDG", Pipe::memory, atomic<Space::global, Use::reduction>, OPERATIONS HINTS},
    {"RED", Pipe::memory, atomic<Space::global, Use::reduction>, OPERATIONS HINTS},
    {"ATOMS", Pipe::memory, atomic<Space::shared, Use::atomic>, OPERATIONS},
    {"ATOMS.POPC.INC.32", Pipe::memory, atomic<Space::shared, Use::tally>},
    {"ATOMS.CAST.SPIN", Pipe::memory, spin, "64"},
};

}  // namespace interpreter
