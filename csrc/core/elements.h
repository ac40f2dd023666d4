// Single elements of an operand, widened exactly.
#pragma once

#include "core/lanes.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

CPFAST_INLINE int64_t element_size(DType dtype) {
  return dtype == DType::float32   ? 4
         : dtype == DType::float64 ? 8
         : dtype == DType::boolean ? 1
                                   : 2;
}

CPFAST_INLINE const char* address_of(const Matrix& matrix, int64_t row, int64_t col) {
  const int64_t offset = row * matrix.row_stride + col * matrix.col_stride;
  return static_cast<const char*>(matrix.data) + offset * element_size(matrix.dtype);
}

CPFAST_INLINE Matrix transposed(const Matrix& matrix) {
  return {matrix.data, matrix.dtype, matrix.col_stride, matrix.row_stride};
}

// The same scores with samples and cells swapped, which makes a column a pool.
CPFAST_INLINE Source transposed(const Source& s) {
  return {s.cols,
          s.rows,
          s.compute,
          s.score,
          transposed(s.truth),
          transposed(s.pred),
          transposed(s.upper),
          transposed(s.scale),
          transposed(s.mask)};
}

CPFAST_INLINE float from_bfloat16(uint16_t bits) {
  return bit_cast<float>(static_cast<uint32_t>(bits) << 16);
}

CPFAST_INLINE float from_float16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000u) << 16;
  const uint32_t rest = bits & 0x7fffu;
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24f);
  const uint32_t rebased = (rest << 13) + (rest >= 0x7c00u ? 0x70000000u : 0x38000000u);
  return bit_cast<float>(sign | (rest < 0x400u ? subnormal : rebased));
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
