// What lets the core be written once for a CUDA thread's scalars and a CPU's SIMD vectors.
//
// A "lanes" type L has Scalar (float or double), ScalarKey (the signed integer of that width),
// and Real and Key, which hold one or several of them. Core functions use only operators that
// mean the same on both, and `condition ? a : b` in place of branches.
#pragma once

#include <cstdint>

#include "core/args.h"

#ifdef __CUDACC__
#define CPFAST_INLINE __host__ __device__ __forceinline__
#elif defined(__SANITIZE_ADDRESS__) || !defined(__OPTIMIZE__)
// Builds that only check the code compile each function once, which is several times quicker.
#define CPFAST_INLINE inline
#else
#define CPFAST_INLINE inline __attribute__((always_inline))
#endif

// Each instruction set gets its own namespace, or the linker could keep the AVX-512 copy of a
// function for all of them.
#ifndef CPFAST_TARGET
#define CPFAST_TARGET generic
#endif

namespace cpfast {
inline namespace CPFAST_TARGET {

template <class C>
struct Limits;

template <>
struct Limits<float> {
  using Key = int32_t;
  using Unsigned = uint32_t;
  static constexpr DType dtype = DType::float32;
  static constexpr Key key_max = INT32_MAX;
  static constexpr Key infinity_bits = 0x7f800000;
  static constexpr float epsilon = 0x1p-23f;
  static constexpr float largest = 0x1.fffffep127f;
};

template <>
struct Limits<double> {
  using Key = int64_t;
  using Unsigned = uint64_t;
  static constexpr DType dtype = DType::float64;
  static constexpr Key key_max = INT64_MAX;
  static constexpr Key infinity_bits = 0x7ff0000000000000;
  static constexpr double epsilon = 0x1p-52;
  static constexpr double largest = 0x1.fffffffffffffp1023;
};

template <class C>
struct OneLane {
  using Scalar = C;
  using ScalarKey = typename Limits<C>::Key;
  using Real = Scalar;
  using Key = ScalarKey;
};

template <class L>
using Real = typename L::Real;
template <class L>
using Key = typename L::Key;
template <class L>
using LimitsOf = Limits<typename L::Scalar>;

template <class To, class From>
CPFAST_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
CPFAST_INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
CPFAST_INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

CPFAST_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
CPFAST_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class L>
CPFAST_INLINE Real<L> infinity() {
  return bit_cast<Real<L>>(Key<L>{} + LimitsOf<L>::infinity_bits);
}

template <class L>
CPFAST_INLINE Real<L> not_a_number() {
  return bit_cast<Real<L>>(Key<L>{} + LimitsOf<L>::key_max);
}

template <class L>
CPFAST_INLINE Real<L> magnitude(Real<L> x) {
  return bit_cast<Real<L>>(bit_cast<Key<L>>(x) & LimitsOf<L>::key_max);
}

template <class L>
CPFAST_INLINE auto is_finite(Real<L> x) {
  return magnitude<L>(x) < infinity<L>();
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
