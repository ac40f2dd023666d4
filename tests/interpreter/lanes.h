// A value for each of a warp's lanes, in loops that the compiler can turn into vector code.
#pragma once

#include <stdint.h>

namespace interpreter {

constexpr int kLanes = 32;

// A bit for each lane.
using Mask = uint32_t;
constexpr Mask kAllLanes = ~Mask{0};

template <class T>
struct alignas(32) Lanes {
  T values[kLanes];
  constexpr T& operator[](int lane) { return values[lane]; }
  constexpr T operator[](int lane) const { return values[lane]; }
};
using Words = Lanes<uint32_t>;
using Pairs = Lanes<uint64_t>;

template <class Function>
auto by_lane(Function value_of) {
  Lanes<decltype(value_of(0))> result;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = value_of(lane);
  return result;
}

template <class T>
Lanes<T> broadcast(T value) {
  return by_lane([=](int) { return value; });
}

// A table, because not every instruction set can shift each element by its own amount.
constexpr Words kLaneBits = [] {
  Words bits{};
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = Mask{1} << lane;
  return bits;
}();

inline bool holds(Mask mask, int lane) { return mask & kLaneBits[lane]; }
inline int first_lane(Mask mask) { return __builtin_ctz(mask); }
inline int count_lanes(Mask mask) { return __builtin_popcount(mask); }

template <class Function>
Mask lanes_where(Function is_true) {
  Mask mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= kLaneBits[lane] & -Mask{is_true(lane)};
  return mask;
}

template <class Function>
void for_lanes(Mask mask, Function visit) {
  for (; mask; mask &= mask - 1) visit(first_lane(mask));
}

template <class To, class From>
To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace interpreter
