#include "cpu/read.h"

#include "core/score.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

template <class T, class C, class Widen>
CPFAST_INLINE void convert(const char* start, int64_t stride, int64_t size, C* __restrict to,
                           Widen widen) {
  const T* __restrict from = reinterpret_cast<const T*>(start);
  if (stride == 1) {
    for (int64_t i = 0; i < size; ++i) to[i] = widen(from[i]);
  } else {
    for (int64_t i = 0; i < size; ++i) to[i] = widen(from[i * stride]);
  }
}

template <class C>
void convert_float16(const char* start, int64_t stride, int64_t size, C* to) {
  int64_t done = 0;
#ifdef __F16C__
  if constexpr (sizeof(C) == sizeof(float)) {
    for (; stride == 1 && done + 8 <= size; done += 8) {
      const auto* from = reinterpret_cast<const __m128i*>(start + 2 * done);
      _mm256_storeu_ps(to + done, _mm256_cvtph_ps(_mm_loadu_si128(from)));
    }
  }
#endif
  convert<uint16_t>(start + 2 * done, stride, size - done, to + done,
                    [](uint16_t bits) { return from_float16(bits); });
}

template <class C, Score score, bool scaled>
void read_keys(const Source& source, const Segment& segment, const Segment& next, KeyOf<C>* keys) {
  using L = Simd<C>;
  constexpr bool has_pred = score != Score::value;
  constexpr bool has_upper = score == Score::interval;
  Scratch<C> scratch[4];
  const C* truth = read_masked(source.truth, source.mask, segment, scratch[0]);
  const C* pred = has_pred ? read_values(source.pred, segment, scratch[1]) : truth;
  const C* upper = has_upper ? read_values(source.upper, segment, scratch[2]) : truth;
  const C* scale = scaled ? read_values(source.scale, segment, scratch[3]) : truth;
  const char* next_truth = prefetch_address(source.truth, next);
  const char* next_pred = prefetch_address(source.pred, next);
  const char* next_upper = prefetch_address(source.upper, next);
  const char* next_scale = prefetch_address(source.scale, next);
  const int64_t size = segment.size;
  for (int64_t i = 0; i < size; i += L::width) {
    __builtin_prefetch(next_truth + i * sizeof(C));
    if constexpr (has_pred) __builtin_prefetch(next_pred + i * sizeof(C));
    if constexpr (has_upper) __builtin_prefetch(next_upper + i * sizeof(C));
    if constexpr (scaled) __builtin_prefetch(next_scale + i * sizeof(C));
    store(keys + i, score_key<L, score, scaled>(load(truth + i), load(pred + i), load(upper + i),
                                                load(scale + i)));
  }
}

template <class C>
void pad(const Segment& segment, C* values) {
  const int64_t end = round_up(segment.size, Simd<C>::width);
  for (int64_t i = segment.size; i < end; ++i) values[i] = not_a_number<OneLane<C>>();
}

// Copies entries of an operand side by side. The loop is short, so many loads wait at once.
Matrix gathered(const Matrix& matrix, const Entry* entries, int64_t count, void* room) {
  const auto copy = [&](auto zero) {
    using T = decltype(zero);
    const char* from = static_cast<const char*>(matrix.data);
    const int64_t down = matrix.row_stride * sizeof(T), right = matrix.col_stride * sizeof(T);
    for (int64_t i = 0; i < count; ++i) {
      __builtin_memcpy(static_cast<T*>(room) + i,
                       from + entries[i].row * down + entries[i].col * right, sizeof(T));
    }
  };
  if (!matrix.data) return matrix;
  const int64_t bytes = element_size(matrix.dtype);
  bytes == 8   ? copy(double{})
  : bytes == 4 ? copy(float{})
  : bytes == 2 ? copy(int16_t{})
               : copy('0');
  return {room, matrix.dtype, 0, 1};
}

}  // namespace

template <class C>
const C* read_values(const Matrix& matrix, const Segment& segment, Scratch<C>& scratch) {
  if (!matrix.data) return nullptr;
  const char* start = address_of(matrix, segment.row, segment.col);
  const int64_t stride = matrix.col_stride;
  const int64_t size = segment.size;
  if (matrix.dtype == Limits<C>::dtype && stride == 1 && size % Simd<C>::width == 0) {
    return reinterpret_cast<const C*>(start);
  }
  // Nothing else would prefetch the rest of this row, since the kernel sees only the copy.
  const int64_t bytes = size * element_size(matrix.dtype);
  for (int64_t i = 0; stride == 1 && size == kSegment && i < bytes; i += 64)
    __builtin_prefetch(start + bytes + i);
  C* to = scratch.values;
  const auto cast = [](auto value) { return static_cast<C>(value); };
  switch (matrix.dtype) {
    case DType::float32:
      convert<float>(start, stride, size, to, cast);
      break;
    case DType::float64:
      convert<double>(start, stride, size, to, cast);
      break;
    case DType::float16:
      convert_float16(start, stride, size, to);
      break;
    default:
      convert<uint16_t>(start, stride, size, to, [](uint16_t bits) { return from_bfloat16(bits); });
  }
  pad(segment, to);
  return to;
}

template <class C>
const C* read_masked(const Matrix& matrix, const Matrix& mask, const Segment& segment,
                     Scratch<C>& scratch) {
  const C* values = read_values(matrix, segment, scratch);
  if (!mask.data) return values;
  const auto* counts = reinterpret_cast<const uint8_t*>(address_of(mask, segment.row, segment.col));
  const int64_t size = segment.size;
  C* to = scratch.values;
  // All bits set is a NaN, and an `or` vectorises where a choice between floats does not.
  const auto apply = [&](int64_t stride) {
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (int64_t i = 0; i < size; ++i) {
      to[i] = bit_cast<C>(bit_cast<KeyOf<C>>(values[i]) | -KeyOf<C>(counts[i * stride] == 0));
    }
  };
  mask.col_stride == 1 ? apply(1) : apply(mask.col_stride);
  pad(segment, to);
  return to;
}

template <class C>
ReadKeys<C> key_reader(const Source& source) {
  return visit_score(source, [](auto tag) -> ReadKeys<C> {
    return read_keys<C, decltype(tag)::score, decltype(tag)::scaled>;
  });
}

template <class C>
void read_keys_at(const Source& source, const Entry* entries, int64_t count, KeyOf<C>* keys) {
  const ReadKeys<C> read = key_reader<C>(source);
  Scratch<C> scratch[5];
  for (int64_t first = 0; first < count; first += kSegment) {
    const Segment all{0, 0, lesser(kSegment, count - first)};
    Source copy = source;
    Scratch<C>* room = scratch;
    Matrix* const operands[] = {&copy.truth, &copy.pred, &copy.upper, &copy.scale, &copy.mask};
    for (Matrix* operand : operands) {
      *operand = gathered(*operand, entries + first, all.size, room++);
    }
    read(copy, all, all, keys + first);
  }
}

template void read_keys_at<float>(const Source&, const Entry*, int64_t, int32_t*);
template void read_keys_at<double>(const Source&, const Entry*, int64_t, int64_t*);
template const float* read_values(const Matrix&, const Segment&, Scratch<float>&);
template const double* read_values(const Matrix&, const Segment&, Scratch<double>&);
template const float* read_masked(const Matrix&, const Matrix&, const Segment&, Scratch<float>&);
template const double* read_masked(const Matrix&, const Matrix&, const Segment&, Scratch<double>&);
template ReadKeys<float> key_reader<float>(const Source&);
template ReadKeys<double> key_reader<double>(const Source&);

}  // namespace CPFAST_TARGET
}  // namespace cpfast
