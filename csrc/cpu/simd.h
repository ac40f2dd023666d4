// SIMD vectors of the width that this build was given, as compiler vector extensions.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/keys.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

constexpr int kVectorBytes = CPFAST_VECTOR_BYTES;

template <class T, int bytes = kVectorBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(bytes)));
};

template <class T, int bytes = kVectorBytes>
using Vector = typename VectorOf<T, bytes>::type;

template <class C>
using KeyOf = typename Limits<C>::Key;

template <class C>
struct Simd {
  using Scalar = C;
  using ScalarKey = KeyOf<C>;
  using Real = Vector<Scalar>;
  using Key = Vector<ScalarKey>;
  static constexpr int width = kVectorBytes / sizeof(C);
};

template <int bytes = kVectorBytes, class T>
CPFAST_INLINE Vector<T, bytes> load(const T* from) {
  Vector<T, bytes> vector;
  __builtin_memcpy(&vector, from, bytes);
  return vector;
}

template <class T, class V>
CPFAST_INLINE void store(T* to, V vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// Stores the first `count` lanes, or all of them if there are fewer.
template <class T, class V>
CPFAST_INLINE void store_first(T* to, V vector, int64_t count) {
  if (count * sizeof(T) >= sizeof vector) return store(to, vector);
  for (int lane = 0; lane < count; ++lane) to[lane] = vector[lane];
}

// Loads the first `count` lanes, or all of them if there are fewer; the rest are zero.
template <class T>
CPFAST_INLINE Vector<T> load_first(const T* from, int64_t count) {
  if (count * sizeof(T) >= kVectorBytes) return load(from);
  Vector<T> vector{};
  for (int lane = 0; lane < count; ++lane) vector[lane] = from[lane];
  return vector;
}

// Whether any lane of a comparison's result is true.
template <class Mask>
CPFAST_INLINE bool any(Mask mask) {
#if defined(__AVX512F__) && CPFAST_VECTOR_BYTES == 64
  return _mm512_test_epi32_mask(bit_cast<__m512i>(mask), bit_cast<__m512i>(mask)) != 0;
#elif defined(__AVX2__) && CPFAST_VECTOR_BYTES == 32
  return _mm256_movemask_epi8(bit_cast<__m256i>(mask)) != 0;
#else
  const auto words = bit_cast<Vector<uint64_t>>(mask);
  uint64_t bits = 0;
  for (int i = 0; i < kVectorBytes / 8; ++i) bits |= words[i];
  return bits != 0;
#endif
}

#if defined(__AVX512F__) && CPFAST_VECTOR_BYTES == 64
// One bit a lane. Given `a > b`, GCC would spread these bits over a vector and gather them again.
template <class Keys>
CPFAST_INLINE unsigned greater_bits(Keys a, Keys b) {
  const auto x = bit_cast<__m512i>(a), y = bit_cast<__m512i>(b);
  return sizeof a[0] == 4 ? _mm512_cmpgt_epi32_mask(x, y) : _mm512_cmpgt_epi64_mask(x, y);
}
#endif

template <class Keys>
CPFAST_INLINE bool any_greater(Keys a, Keys b) {
#if defined(__AVX512F__) && CPFAST_VECTOR_BYTES == 64
  return greater_bits(a, b) != 0;
#else
  return any(a > b);
#endif
}

// Writes the values strictly between `low` and `high` to `to`, which has room for a whole vector,
// and returns how many they are.
template <class K>
CPFAST_INLINE int store_between(K* to, Vector<K> values, K low, K high) {
#if defined(__AVX512F__) && CPFAST_VECTOR_BYTES == 64
  const unsigned set =
      greater_bits(values, Vector<K>{} + low) & greater_bits(Vector<K>{} + high, values);
  const auto all = bit_cast<__m512i>(values);
  // Compressing straight into memory is microcoded on AMD's processors.
  store(to, sizeof(K) == 4 ? _mm512_mask_compress_epi32(all, set, all)
                           : _mm512_mask_compress_epi64(all, set, all));
  return __builtin_popcount(set);
#elif defined(__AVX2__) && CPFAST_VECTOR_BYTES == 32
  // For each set of 32-bit lanes, their indices in order, four bits each.
  struct Table {
    uint32_t indices[256] = {};
    constexpr Table() {
      for (int set = 0; set < 256; ++set) {
        for (int lane = 7; lane >= 0; --lane) {
          if (set >> lane & 1) indices[set] = indices[set] << 4 | lane;
        }
      }
    }
  };
  static constexpr Table table;
  const int set = _mm256_movemask_ps(bit_cast<__m256>((values > low) & (values < high)));
  const auto order =
      (Vector<uint32_t>{} + table.indices[set]) >> Vector<uint32_t>{0, 4, 8, 12, 16, 20, 24, 28};
  store(to, _mm256_permutevar8x32_epi32(bit_cast<__m256i>(values), bit_cast<__m256i>(order)));
  return __builtin_popcount(set) / (sizeof(K) / 4);
#else
  const Vector<K> chosen = (values > low) & (values < high);
  int count = 0;
  if (!any(chosen)) return 0;
  for (unsigned lane = 0; lane < kVectorBytes / sizeof(K); ++lane) {
    to[count] = values[lane];
    count -= chosen[lane];
  }
  return count;
#endif
}

// One bit for each byte.
CPFAST_INLINE uint64_t equal_bits(Vector<int8_t> a, Vector<int8_t> b) {
#if defined(__AVX512F__) && CPFAST_VECTOR_BYTES == 64
  return _mm512_cmpeq_epi8_mask(bit_cast<__m512i>(a), bit_cast<__m512i>(b));
#elif defined(__AVX2__) && CPFAST_VECTOR_BYTES == 32
  return static_cast<uint32_t>(_mm256_movemask_epi8(bit_cast<__m256i>(a == b)));
#else
  // Each byte keeps a bit of its own, and the product adds all eight up in the top byte.
  const auto words = bit_cast<Vector<uint64_t>>(a == b) & 0x8040201008040201;
  constexpr uint64_t kOnes = 0x0101010101010101;
  uint64_t bits = 0;
  for (int i = 0; i < kVectorBytes / 8; ++i) bits |= words[i] * kOnes >> 56 << 8 * i;
  return bits;
#endif
}

// a * b + c, in one instruction where there is one. The build never fuses of its own accord.
CPFAST_INLINE Vector<float> fused(Vector<float> a, Vector<float> b, Vector<float> c) {
#if defined(__AVX512F__) && CPFAST_VECTOR_BYTES == 64
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__) && CPFAST_VECTOR_BYTES == 32
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

CPFAST_INLINE Vector<double> fused(Vector<double> a, Vector<double> b, Vector<double> c) {
#if defined(__AVX512F__) && CPFAST_VECTOR_BYTES == 64
  return _mm512_fmadd_pd(a, b, c);
#elif defined(__FMA__) && CPFAST_VECTOR_BYTES == 32
  return _mm256_fmadd_pd(a, b, c);
#else
  return a * b + c;
#endif
}

// NaN becomes `low`. Given constant limits, GCC would compare and blend.
template <class V>
CPFAST_INLINE V clamped(V x, V low, V high) {
#if defined(__AVX2__) || (defined(__x86_64__) && CPFAST_VECTOR_BYTES == 16)
  asm("" : "+v"(low), "+v"(high));
#endif
  return lesser(greater(x, low), high);
}

// The sum must fit in a lane.
template <class V>
CPFAST_INLINE auto sum_of_lanes(V vector) {
  auto sum = vector[0];
  for (unsigned lane = 1; lane < sizeof vector / sizeof sum; ++lane) sum += vector[lane];
  return sum;
}

// The lanes of one half of a vector of floats, or of a whole vector of doubles.
CPFAST_INLINE Vector<double> doubles_of(Vector<double> values, int) { return values; }

CPFAST_INLINE Vector<double> doubles_of(Vector<float> values, int half) {
  // GCC would convert a generic vector a few lanes at a time.
#if defined(__AVX512F__) && CPFAST_VECTOR_BYTES == 64
  return _mm512_maskz_cvtps_pd(0xff, half ? _mm512_maskz_extractf32x8_ps(0xff, values, 1)
                                          : _mm512_maskz_extractf32x8_ps(0xff, values, 0));
#elif defined(__AVX2__) && CPFAST_VECTOR_BYTES == 32
  return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(values, 1) : _mm256_castps256_ps128(values));
#else
  Vector<float, kVectorBytes / 2> halves[2];
  __builtin_memcpy(halves, &values, sizeof values);
  return __builtin_convertvector(halves[half], Vector<double>);
#endif
}

CPFAST_INLINE Vector<float> load_bfloat16(const uint16_t* from) {
  const auto halves = load<kVectorBytes / 2>(from);
#if defined(__AVX512F__) && CPFAST_VECTOR_BYTES == 64
  const auto words = _mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(halves));
#elif defined(__AVX2__) && CPFAST_VECTOR_BYTES == 32
  const auto words = _mm256_cvtepu16_epi32(bit_cast<__m128i>(halves));
#else
  const auto words = __builtin_convertvector(halves, Vector<uint32_t>);
#endif
  return bit_cast<Vector<float>>(bit_cast<Vector<uint32_t>>(words) << 16);
}

// Calls visit(float{}) or visit(double{}).
template <class Visit>
CPFAST_INLINE void visit_compute(DType compute, const Visit& visit) {
  compute == DType::float32 ? visit(float{}) : visit(double{});
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
