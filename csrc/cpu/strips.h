// Binary searches in the tables of adjacent cells, which lie in SIMD lanes.
#pragma once

#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

// A strip's table serves this many rows while it is in the L1 cache.
constexpr int kTableRows = 64;
// Searches that run side by side, since each step waits for its loads.
constexpr int kSearches = 8;

template <class C>
CPFAST_INLINE Vector<C> gather(const C* from, Vector<KeyOf<C>> places) {
  Vector<C> values{};
#pragma GCC unroll 16
  for (int lane = 0; lane < Simd<C>::width; ++lane) values[lane] = from[places[lane]];
  return values;
}

// The tables of a vector of cells.
template <class C>
struct TableStrip {
  using L = Simd<C>;
  using K = KeyOf<C>;
  const C* entries;
  K pitch;  // from one row to the next
  K rows;
  Key<L> counts{}, lanes{};

  TableStrip(const Table& table, const C* entries, K pitch, int64_t col, int64_t cells)
      : entries(entries), pitch(pitch), rows(static_cast<K>(table.rows)) {
    for (int lane = 0; lane < lesser<int64_t>(L::width, cells); ++lane) {
      counts[lane] =
          static_cast<K>(lesser(greater<int64_t>(table.counts[col + lane], 0), table.rows));
      lanes[lane] = lane;
    }
  }

  CPFAST_INLINE Real<L> at(Key<L> row) const { return gather(entries, row * pitch + lanes); }

  // How many entries are below each value, or at most it if `inclusive`.
  template <bool inclusive, int n>
  CPFAST_INLINE void search(const Real<L> (&values)[n], Key<L> (&places)[n]) const {
    fill(places, n, Key<L>{});
    Key<L> span = counts + 1;
    for (K longest = rows + 1; longest > 1; longest -= longest / 2) {
      // A lane that has finished looks at its first entry, and stays where it is.
      const Key<L> half = span >> 1, moves = half > 0;
      span -= half;
#pragma GCC unroll 8
      for (int i = 0; i < n; ++i) {
        const Real<L> entry = at((places[i] + half - 1) & moves);
        places[i] += half & (inclusive ? entry <= values[i] : entry < values[i]);
      }
    }
  }
};

// Rows of a tile, turned so that each strip's lie together.
template <class T>
class Strips {
 public:
  Strips(int64_t cells, int64_t rows)
      : pitch_(round_up(rows, 4) + 2), vectors_(ceil_div(cells, kWidth) * pitch_) {}

  Vector<T>* operator[](int64_t cell) const { return vectors_ + cell / kWidth * pitch_; }

  void put(int64_t row, const T* values, int64_t cells) {
    for (int64_t i = 0; i < cells; i += kWidth) (*this)[i][row] = load_first(values + i, cells - i);
  }

  void put_table(const Table& table, int64_t cols, const Segment& cells) {
    const T* from = static_cast<const T*>(table.entries) + cells.col;
    for (int64_t row = 0; row < table.rows; ++row, from += cols) {
      for (int64_t i = 0; row + 2 < table.rows && i < cells.size; i += 64 / sizeof(T)) {
        __builtin_prefetch(from + 2 * cols + i);
      }
      put(row, from, cells.size);
    }
  }

 private:
  static constexpr int kWidth = kVectorBytes / sizeof(T);
  const int64_t pitch_;  // a little over the rows, so that strips do not share their cache sets
  Buffer<Vector<T>> vectors_;
};

}  // namespace CPFAST_TARGET
}  // namespace cpfast
