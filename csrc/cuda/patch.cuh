// Loads and stores of a thread's patch, for any dtype and strides.
//
// A load has two steps. `fetch` only issues it, and `widen` first uses the bits. Fetching every
// operand before widening any keeps all their loads in flight at once.
#pragma once

#include "core/elements.h"
#include "cuda/team.cuh"

namespace cpfast::cuda {

template <class C>
constexpr int kWidth = kPieceBytes / sizeof(C);

// Piece i starts at (row + i * row_step, col + i * col_step).
template <class C, int pieces = kPieces>
struct Patch {
  static constexpr int width = kWidth<C>;
  static constexpr unsigned everything = (1u << (pieces * width)) - 1;
  int64_t row, col;
  int row_step, col_step;
  unsigned inside = 0;  // a bit for each entry
  bool ragged = false;  // some piece is partly inside

  CPFAST_DEVICE Patch(int64_t row, int64_t col, int row_step, int col_step, int64_t row_end,
                      int64_t col_end)
      : row(row), col(col), row_step(row_step), col_step(col_step) {
    if (row_of(pieces - 1) < row_end && col_of(pieces - 1, width - 1) < col_end) {
      inside = everything;
      return;
    }
    const int rows = static_cast<int>(lesser<int64_t>(greater<int64_t>(row_end - row, 0), 1 << 30));
    const int cols = static_cast<int>(lesser<int64_t>(greater<int64_t>(col_end - col, 0), 1 << 30));
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      const int held = i * row_step < rows ? lesser(greater(cols - i * col_step, 0), width) : 0;
      inside |= ((1u << held) - 1) << (i * width);
      ragged |= held % width != 0;
    }
  }

  CPFAST_DEVICE bool has(int i, int j) const { return inside >> (i * width + j) & 1; }
  CPFAST_DEVICE bool full() const { return inside == everything; }
  CPFAST_DEVICE int64_t row_of(int i) const { return row + i * row_step; }
  CPFAST_DEVICE int64_t col_of(int i, int j) const { return col + (i * col_step + j); }
};

template <class T>
struct alignas(kPieceBytes) Piece {
  T at[kWidth<T>];
};

template <class T, int pieces = kPieces>
struct Values {
  Piece<T> piece[pieces];

  CPFAST_DEVICE T& operator()(int i, int j) { return piece[i].at[j]; }
  CPFAST_DEVICE T operator()(int i, int j) const { return piece[i].at[j]; }
};

// The bits of each piece, packed as they lie in memory; zero outside the patch.
template <int pieces = kPieces>
using Fetched = Values<unsigned, pieces>;

// The operands that nearly every call has. A kernel can fetch them a patch ahead.
struct Pending {
  Fetched<> truth, pred;
};

template <class T, int pieces = kPieces, class Visit>
CPFAST_DEVICE void for_each_entry(Visit visit) {
#pragma unroll
  for (int i = 0; i < pieces; ++i) {
#pragma unroll
    for (int j = 0; j < kWidth<T>; ++j) visit(i, j);
  }
}

// Calls visit(patch) for this lane's share of its team's part. Lanes differ in their counts.
template <class C, int pieces = kPieces, class Visit>
CPFAST_DEVICE void for_each_patch(const Grid& grid, const Team& team, Visit visit) {
  const int shift = __ffs(grid.across) - 1;
  const int tall = grid.lanes >> shift, wide = grid.across * kWidth<C>;
  const int row_step = grid.along_row ? 0 : tall, col_step = grid.along_row ? wide : 0;
  const int64_t first_row = team.rows.begin + (team.lane >> shift);
  const int64_t first_col = team.cols.begin + (team.lane & (grid.across - 1)) * kWidth<C>;
#pragma unroll 1
  for (int64_t col = first_col; col < team.cols.end; col += wide + (pieces - 1) * col_step) {
#pragma unroll 1
    for (int64_t row = first_row; row < team.rows.end; row += tall + (pieces - 1) * row_step) {
      visit(Patch<C, pieces>(row, col, row_step, col_step, team.rows.end, team.cols.end));
    }
  }
}

template <int bytes>
CPFAST_DEVICE Piece<unsigned> load_aligned(const void* address) {
  if constexpr (bytes == 16) {
    const uint4 bits = __ldg(static_cast<const uint4*>(address));
    return {{bits.x, bits.y, bits.z, bits.w}};
  } else if constexpr (bytes == 8) {
    const uint2 bits = __ldg(static_cast<const uint2*>(address));
    return {{bits.x, bits.y}};
  } else if constexpr (bytes == 4) {
    return {{__ldg(static_cast<const unsigned*>(address))}};
  } else if constexpr (bytes == 2) {
    return {{__ldg(static_cast<const unsigned short*>(address))}};
  } else {
    return {{__ldg(static_cast<const unsigned char*>(address))}};
  }
}

CPFAST_DEVICE bool are_aligned(const char* first, int64_t step, unsigned bytes) {
  return static_cast<unsigned>(reinterpret_cast<uintptr_t>(first) | step) % bytes == 0;
}

// Stops the compiler from moving what is computed from `value` out of a loop. Offsets into every
// operand, present or not, would otherwise hold registers throughout.
template <class T>
CPFAST_DEVICE T unhoisted(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
  return value;
}

// Where a patch lies in a matrix, in elements.
struct Placement {
  int64_t first, step;
};

template <class C, int pieces>
CPFAST_DEVICE Placement place(const Matrix& matrix, const Patch<C, pieces>& patch) {
  return {patch.row * matrix.row_stride + unhoisted(patch.col) * matrix.col_stride,
          patch.row_step * matrix.row_stride + patch.col_step * matrix.col_stride};
}

// For elements of `size` bytes: one load for each piece where it can be, else one for each entry.
template <int size, class C, int pieces>
CPFAST_DEVICE Fetched<pieces> fetch_sized(const Matrix& matrix, const Patch<C, pieces>& patch,
                                          const Placement& placement) {
  constexpr int bytes = size * kWidth<C>;
  const char* first = static_cast<const char*>(matrix.data) + placement.first * size;
  const int64_t step = placement.step * size, right = matrix.col_stride * size;
  Fetched<pieces> bits{};
  if (matrix.col_stride == 1 && !patch.ragged && are_aligned(first, step, bytes)) {
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      if (patch.has(i, 0)) bits.piece[i] = load_aligned<bytes>(first + i * step);
    }
    return bits;
  }
  // One address is stepped, where sixteen computed at once would crowd out the registers.
  const char* address = first;
  for_each_entry<C, pieces>([&](int i, int j) {
    Piece<unsigned> element{};
    if (patch.has(i, j)) element = load_aligned<size>(address);
    address += j + 1 < kWidth<C> ? right : step - j * right;
    bits(i, j * size / 4) |= element.at[0] << (j * size % 4 * 8);
    if constexpr (size == 8) bits(i, 2 * j + 1) = element.at[1];
  });
  return bits;
}

template <class C, int pieces>
CPFAST_DEVICE Fetched<pieces> fetch(const Matrix& matrix, const Patch<C, pieces>& patch) {
  if (!matrix.data) return {};
  const Placement placement = place(matrix, patch);
  if constexpr (sizeof(C) == 8) {
    if (matrix.dtype == DType::float64) return fetch_sized<8>(matrix, patch, placement);
  }
  if (matrix.dtype == DType::float32) return fetch_sized<4>(matrix, patch, placement);
  return fetch_sized<2>(matrix, patch, placement);
}

template <class C, int pieces>
CPFAST_DEVICE Fetched<pieces> fetch_mask(const Matrix& mask, const Patch<C, pieces>& patch) {
  if (!mask.data) return {};
  return fetch_sized<1>(mask, patch, place(mask, patch));
}

CPFAST_DEVICE float widen_float16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  return from_float16(bits);
#endif
}

template <class C, int pieces>
CPFAST_DEVICE Values<C, pieces> widen(const Matrix& matrix, const Fetched<pieces>& bits) {
  Values<C, pieces> values;
  const auto fill = [&](auto element) {
    for_each_entry<C, pieces>([&](int i, int j) { values(i, j) = element(i, j); });
  };
  const auto half = [&](int i, int j) {
    return static_cast<uint16_t>(bits(i, j / 2) >> j % 2 * 16);
  };
  if (matrix.dtype == DType::float16) {
    fill([&](int i, int j) { return widen_float16(half(i, j)); });
  } else if (matrix.dtype == DType::bfloat16) {
    fill([&](int i, int j) { return from_bfloat16(half(i, j)); });
  } else if (sizeof(C) == 4 || matrix.dtype == DType::float32) {
    fill([&](int i, int j) { return bit_cast<float>(bits(i, j)); });
  } else if constexpr (sizeof(C) == 8) {
    fill([&](int i, int j) {
      return bit_cast<double>(uint64_t{bits(i, 2 * j + 1)} << 32 | bits(i, 2 * j));
    });
  }
  return values;
}

// Makes truths NaN wherever they are masked or outside the patch.
template <class C, int pieces>
CPFAST_DEVICE Values<C, pieces> observed_only(Values<C, pieces> values, const Matrix& mask,
                                              const Fetched<pieces>& mask_bits,
                                              const Patch<C, pieces>& patch) {
  const auto keep_only = [&](auto counts) {
    for_each_entry<C, pieces>([&](int i, int j) {
      if (!counts(i, j)) values(i, j) = not_a_number<OneLane<C>>();
    });
  };
  if (mask.data) {
    keep_only([&](int i, int j) { return (mask_bits(i, 0) & 0xFFu << 8 * j) != 0; });
  } else if (!patch.full()) {
    keep_only([&](int i, int j) { return patch.has(i, j); });
  }
  return values;
}

template <class C, int pieces>
CPFAST_DEVICE Values<C, pieces> widen_truth(const Matrix& truth, const Fetched<pieces>& bits,
                                            const Matrix& mask, const Fetched<pieces>& mask_bits,
                                            const Patch<C, pieces>& patch) {
  return observed_only(widen<C>(truth, bits), mask, mask_bits, patch);
}

// Reads a contiguous array with a value for each column.
template <class C, int pieces>
CPFAST_DEVICE Values<C, pieces> load_by_col(const void* array, const Patch<C, pieces>& patch) {
  const Matrix matrix{array, Limits<C>::dtype, 0, 1};
  return widen<C>(matrix, fetch(matrix, patch));
}

// Writes into a contiguous matrix of `cols` columns.
template <class C, int pieces>
CPFAST_DEVICE void store(void* matrix, int64_t cols, const Patch<C, pieces>& patch,
                         const Values<C, pieces>& values) {
  C* const first = static_cast<C*>(matrix) + patch.row * cols + patch.col;
  const int64_t step = patch.row_step * cols + patch.col_step;
  if (!patch.ragged && are_aligned(reinterpret_cast<char*>(first), step * sizeof(C), kPieceBytes)) {
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      if (patch.has(i, 0))
        __stwb(reinterpret_cast<uint4*>(first + i * step), bit_cast<uint4>(values.piece[i]));
    }
    return;
  }
  for_each_entry<C, pieces>([&](int i, int j) {
    if (patch.has(i, j)) first[i * step + j] = values(i, j);
  });
}

}  // namespace cpfast::cuda
