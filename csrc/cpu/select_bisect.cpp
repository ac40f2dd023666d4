// Selection of any rank, in time linear in the samples whatever the data.
//
// The answer's bits are found from the top: a bit is set if fewer keys than the rank lie below
// the result. Counting works on 16 bits of the key at a time, which puts two or four times the
// cells in a vector. Clamping keys to the range still in question keeps the rank as it is.
#include "core/rank.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

using Digits = Vector<int16_t>;
constexpr int kStripCells = kVectorBytes / sizeof(int16_t);

// For fewer than 2^16 rows, as the counts are unsigned 16-bit numbers.
Digits count_below(const Digits* digits, int64_t rows, Digits limit) {
  using Counts = Vector<uint16_t>;
  Counts counts[4] = {};
  int64_t row = 0;
  for (; row + 4 <= rows; row += 4) {
    for (int i = 0; i < 4; ++i) counts[i] -= bit_cast<Counts>(digits[row + i] < limit);
  }
  for (; row < rows; ++row) counts[0] -= bit_cast<Counts>(digits[row] < limit);
  return bit_cast<Digits>(counts[0] + counts[1] + counts[2] + counts[3]);
}

template <class C>
class BisectSelector {
  using L = Simd<C>;
  using K = KeyOf<C>;
  using Bits = Vector<typename Limits<C>::Unsigned>;
  // A strip is this many vectors of keys. Vector p takes the p-th 16 bits of each lane of Digits.
  static constexpr int kPacked = sizeof(K) / sizeof(int16_t);

 public:
  BisectSelector(const SelectArgs& args, const Tiling& tiling)
      : args_(args),
        rows_(args.source.rows),
        pitch_((ceil_div(tiling.width * sizeof(K), 64) | 1) * 64 / sizeof(K)),
        keys_(rows_ * pitch_),
        digits_(rows_) {}

  void run(const Segment& cells) {
    const ReadKeys<C> read = key_reader<C>(args_.source);
    const int64_t ahead = ceil_div(2048, cells.size * sizeof(C));
    const int64_t written = round_up(cells.size, L::width);
    for (int64_t row = 0; row < rows_; ++row) {
      const Segment next{lesser(row + ahead, rows_ - 1), cells.col, cells.size};
      K* keys = keys_ + row * pitch_;
      read(args_.source, {row, cells.col, cells.size}, next, keys);
      fill(keys + written, round_up(cells.size, kStripCells) - written, missing_key<OneLane<C>>());
    }
    for (int64_t first = 0; first < cells.size; first += kStripCells) {
      select_strip(keys_ + first, cells.col + first,
                   lesser<int64_t>(kStripCells, cells.size - first));
    }
  }

 private:
  void select_strip(const K* keys, int64_t col, int64_t size) {
    Key<L> missing[kPacked] = {};
    for (int64_t row = 0; row < rows_; ++row) {
      for (int p = 0; p < kPacked; ++p) {
        missing[p] -= load(keys + row * pitch_ + p * L::width) == missing_key<L>();
      }
    }
    int64_t* counts = args_.counts + col;
    for (int i = 0; i < size; ++i) counts[i] = rows_ - missing[i / L::width][i % L::width];
    for (int r = 0; r < args_.rank_count; ++r) {
      // Missing keys sort first, so they add to the rank. Zero stands for one out of reach.
      Key<L> ranks[kPacked] = {};
      for (int i = 0; i < size; ++i) {
        const int64_t rank = counts[i] == 0 ? 1 : rank_among(args_.ranks[r], counts[i]);
        if (rank <= counts[i]) ranks[i / L::width][i % L::width] = rank + rows_ - counts[i];
      }
      Key<L> found[kPacked];
      fill(found, kPacked, missing_key<L>());
      for (int shift = 8 * sizeof(K) - 16; shift >= 0; shift -= 16) {
        pack_digits(keys, found, shift);
        add_digit(ranks, shift, found);
      }
      C* values = static_cast<C*>(args_.values) + r * args_.source.cols + col;
      for (int i = 0; i < size; ++i) {
        const int p = i / L::width, lane = i % L::width;
        values[i] = ranks[p][lane] == 0 ? unreachable_value<C>(counts[i])
                                        : from_key<OneLane<C>>(found[p][lane]);
      }
    }
  }

  // Digits are stored with their top bit flipped, because processors compare signed numbers.
  void pack_digits(const K* keys, const Key<L>* found, int shift) {
    const Bits span = ~Bits{} >> (8 * sizeof(K) - 16 - shift);
    Key<L> low[kPacked], high[kPacked];
    for (int p = 0; p < kPacked; ++p) {
      low[p] = found[p];
      high[p] = bit_cast<Key<L>>(bit_cast<Bits>(found[p]) + span);
    }
    Digits* digits = digits_;
    for (int64_t row = 0, rows = rows_, pitch = pitch_; row < rows; ++row) {
      Bits packed{};
      for (int p = 0; p < kPacked; ++p) {
        const Key<L> key =
            lesser(greater(load(keys + row * pitch + p * L::width), low[p]), high[p]);
        packed |= (bit_cast<Bits>(key) - bit_cast<Bits>(low[p])) >> shift << 16 * p;
      }
      digits[row] = bit_cast<Digits>(packed) ^ INT16_MIN;
    }
  }

  void add_digit(const Key<L>* ranks, int shift, Key<L>* found) const {
    constexpr int64_t kCountedAtOnce = 1 << 15;
    Bits digit{};
    for (int bit = 15; bit >= 0; --bit) {
      const Bits flag = (Bits{} + 1) << bit;
      Bits trial = digit;
      for (int p = 0; p < kPacked; ++p) trial |= flag << 16 * p;
      Bits below[kPacked] = {};
      for (int64_t row = 0; row < rows_; row += kCountedAtOnce) {
        const auto counts =
            bit_cast<Bits>(count_below(digits_ + row, lesser(kCountedAtOnce, rows_ - row),
                                       bit_cast<Digits>(trial) ^ INT16_MIN));
        for (int p = 0; p < kPacked; ++p) below[p] += (counts >> 16 * p) & 0xffff;
      }
      for (int p = 0; p < kPacked; ++p) {
        digit |= bit_cast<Bits>(bit_cast<Key<L>>(below[p]) < ranks[p]) & (flag << 16 * p);
      }
    }
    for (int p = 0; p < kPacked; ++p) {
      found[p] =
          bit_cast<Key<L>>(bit_cast<Bits>(found[p]) + (((digit >> 16 * p) & 0xffff) << shift));
    }
  }

  const SelectArgs& args_;
  const int64_t rows_;
  const int64_t pitch_;
  Buffer<K> keys_;
  Buffer<Digits> digits_;
};

}  // namespace

void select_by_bisection(const SelectArgs& args, int64_t first_col, int64_t cols, int threads) {
  // A tile's keys should stay in cache, yet each row of it be long enough to stream from memory.
  constexpr int64_t kTileBytes = 2 << 20;
  visit_compute(args.source.compute, [&](auto zero) {
    using C = decltype(zero);
    const int64_t fitting = round_up(kTileBytes / sizeof(C) / args.source.rows + 1, kStripCells);
    const Tiling tiling(cols, lesser(fitting, kSegment / 2), kStripCells, threads);
    parallel_for(tiling.count, threads, [&](int64_t begin, int64_t end, int) {
      BisectSelector<C> selector(args, tiling);
      for (int64_t tile = begin; tile < end; ++tile) {
        const Segment cells = tiling.segment(0, tile);
        selector.run({0, first_col + cells.col, cells.size});
      }
    });
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
