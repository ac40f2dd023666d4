// Sorts each column by a bitonic network, with adjacent cells in SIMD lanes.
//
// A tile is read into strips, each of which holds a vector of cells from every row, and is sorted
// in the L1 cache. The networks put the largest first, so the keys are negated. That leaves the
// missing key as it is, and so last.
#include "core/network.h"
#include "core/rank.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

// This many keys are sorted in registers, and a strip's rows are padded to a multiple of it.
constexpr int kRun = 16;
// One pass over a strip takes three levels of the network.
constexpr int kRadix = 8;

template <class L>
CPFAST_INLINE Key<L> negated(Key<L> key) {
  return bit_cast<Key<L>>(-bit_cast<Vector<typename LimitsOf<L>::Unsigned>>(key));
}

template <int n, class K, class Network>
CPFAST_INLINE void in_registers(K* keys, int64_t size, const Network& network) {
  for (K* const end = keys + size; keys < end; keys += n) {
    K held[n];
#pragma GCC unroll 16
    for (int i = 0; i < n; ++i) held[i] = keys[i];
    network(held);
#pragma GCC unroll 16
    for (int i = 0; i < n; ++i) keys[i] = held[i];
  }
}

// The functions below work on a span whose length is a power of two. Only its first `size` keys
// exist. The others count as missing, which no step of the network would move.

// Leaves kRadix bitonic parts of `stride` keys, each with none smaller than the next part's. The
// span is two sorted halves if `mirrored`, and otherwise bitonic.
template <class L, bool mirrored, bool whole>
void split(Key<L>* keys, int64_t size, int64_t stride) {
  for (int64_t j = 0; j < stride; ++j) {
    const auto place = [&](int i) {
      return i * stride + (mirrored && i >= kRadix / 2 ? stride - 1 - j : j);
    };
    Key<L> held[kRadix];
#pragma GCC unroll 8
    for (int i = 0; i < kRadix; ++i) {
      held[i] = whole || place(i) < size ? keys[place(i)] : missing_key<L>();
    }
    mirrored ? merge_halves<kRadix>(held) : sort_bitonic<kRadix>(held);
#pragma GCC unroll 8
    for (int i = 0; i < kRadix; ++i) {
      if (whole || place(i) < size) keys[place(i)] = held[i];
    }
  }
}

template <class L, bool mirrored>
void merge(Key<L>* keys, int64_t size, int64_t span) {
  const int64_t stride = span / kRadix;
  if (size == span) {
    split<L, mirrored, true>(keys, size, stride);
  } else if (size > stride) {
    split<L, mirrored, false>(keys, size, stride);
  }
  if (stride == 4) return in_registers<4>(keys, size, [](Key<L>* v) { sort_bitonic<4>(v); });
  if (stride == 8) return in_registers<8>(keys, size, [](Key<L>* v) { sort_bitonic<8>(v); });
  if (stride == 16) return in_registers<16>(keys, size, [](Key<L>* v) { sort_bitonic<16>(v); });
  for (int64_t first = 0; first < size; first += stride) {
    merge<L, false>(keys + first, lesser(stride, size - first), stride);
  }
}

template <class L>
__attribute__((noinline)) void sort_strip(Key<L>* keys, int64_t size) {
  if (size == kRun) return in_registers<kRun>(keys, size, [](Key<L>* v) { sort_keys<kRun>(v); });
  int64_t half = kRun;
  while (2 * half < size) half *= 2;
  sort_strip<L>(keys, half);
  sort_strip<L>(keys + half, size - half);
  merge<L, true>(keys, size, 2 * half);
}

template <class C>
class Sorter {
  using L = Simd<C>;
  using K = KeyOf<C>;

 public:
  Sorter(const SortArgs& args, int64_t widest)
      : args_(args),
        rows_(args.source.rows),
        padded_(round_up(rows_, kRun)),
        pitch_(padded_ + 2),
        keys_(widest / L::width * pitch_),
        distinct_counts_(widest),
        places_(widest),
        kinds_(widest),
        uniform_(widest / L::width) {}

  void run(const Segment& cells) {
    cells_ = cells;
    strips_ = ceil_div(cells.size, L::width);
    read();
    for (int64_t s = 0; s < strips_; ++s) {
      Key<L>* const strip = keys_ + s * pitch_;
      fill(strip + rows_, padded_ - rows_, missing_key<L>());
      sort_strip<L>(strip, padded_);
      strip[padded_] = negated<L>(to_key<L>(infinity<L>()));  // for ranks that are out of reach
      write_counts(strip, s * L::width);
    }
    if (args_.ranks) return write_ranks();
    for (int64_t row = 0; row < rows_; ++row) {
      write_row(row, [&](const Key<L>* strip, int64_t) { return strip[row]; });
    }
  }

 private:
  void read() {
    const ReadKeys<C> read_keys = key_reader<C>(args_.source);
    const int64_t ahead = ceil_div(2048, cells_.size * sizeof(C));
    Scratch<K> line;
    for (int64_t row = 0; row < rows_; ++row) {
      const Segment next{lesser(row + ahead, rows_ - 1), cells_.col, cells_.size};
      read_keys(args_.source, {row, cells_.col, cells_.size}, next, line.values);
      Key<L>* to = keys_ + row;
      for (int64_t s = 0, strips = strips_, pitch = pitch_; s < strips; ++s, to += pitch) {
        *to = negated<L>(load(line.values + s * L::width));
      }
    }
  }

  void write_counts(const Key<L>* strip, int64_t first) {
    Key<L> counts = Key<L>{} + static_cast<K>(rows_);
    for (int64_t row = rows_ - 1; row >= 0; --row) {
      const Key<L> missing = strip[row] == missing_key<L>();
      if (!any(missing)) break;
      counts += missing;
    }
    for (int lane = 0; lane < lesser<int64_t>(L::width, cells_.size - first); ++lane) {
      args_.counts[cells_.col + first + lane] = counts[lane];
    }
  }

  // A rank costs a division, so it is worked out once for each distinct count.
  void write_ranks() {
    int distinct = 0;
    for (int64_t cell = 0; cell < strips_ * L::width; ++cell) {
      const int64_t count = args_.counts[cells_.col + lesser(cell, cells_.size - 1)];
      int kind = 0;
      while (kind < distinct && distinct_counts_[kind] != count) ++kind;
      if (kind == distinct) distinct_counts_[distinct++] = count;
      kinds_[cell] = kind;
      bool& uniform = uniform_[cell / L::width];
      uniform = cell % L::width == 0 || (uniform && kind == kinds_[cell - 1]);
    }
    for (int64_t r = 0; r < args_.rank_count; ++r) {
      for (int kind = 0; kind < distinct; ++kind) {
        const int64_t count = distinct_counts_[kind], rank = rank_among(args_.ranks[r], count);
        places_[kind] = count == 0 ? 0 : rank > count ? padded_ : rank - 1;
      }
      write_row(r, [&](const Key<L>* strip, int64_t s) {
        const int* const kinds = kinds_ + s * L::width;
        if (uniform_[s]) return strip[places_[kinds[0]]];
        Key<L> keys{};
#pragma GCC unroll 16
        for (int lane = 0; lane < L::width; ++lane) keys[lane] = strip[places_[kinds[lane]]][lane];
        return keys;
      });
    }
  }

  template <class Pick>
  void write_row(int64_t row, const Pick& pick) {
    const int64_t cols = args_.source.cols, size = cells_.size, pitch = pitch_;
    C* const to = static_cast<C*>(args_.values) + row * cols + cells_.col;
    const C* const next = row + 1 < args_.rank_count ? to + cols : to;
    const Key<L>* strip = keys_;
    for (int64_t s = 0, i = 0; i < size; ++s, i += L::width, strip += pitch) {
      __builtin_prefetch(next + i, 1);
      store_first(to + i, from_key<L>(negated<L>(pick(strip, s))), size - i);
    }
  }

  const SortArgs& args_;
  const int64_t rows_, padded_;
  const int64_t pitch_;  // a little over the rows, so that strips do not share their cache sets
  Buffer<Key<L>> keys_;
  Buffer<int64_t> distinct_counts_, places_;
  Buffer<int> kinds_;     // each cell's place among the distinct counts
  Buffer<bool> uniform_;  // whether a strip's cells all have one count
  Segment cells_{};
  int64_t strips_ = 0;
};

}  // namespace

void sort(const SortArgs& args, int threads) {
  // A tile's keys should stay in cache, yet each row of it be long enough to stream from memory.
  constexpr int64_t kTileBytes = 2 << 20;
  const Source& source = args.source;
  threads = threads_for(source.rows * source.cols, threads);
  visit_compute(source.compute, [&](auto zero) {
    using C = decltype(zero);
    const int64_t fitting = round_up(kTileBytes / sizeof(C) / source.rows + 1, Simd<C>::width);
    const Tiling tiling(source.cols, lesser(fitting, kSegment), Simd<C>::width, threads);
    parallel_for(tiling.count, threads, [&](int64_t begin, int64_t end, int) {
      Sorter<C> sorter(args, tiling.width);
      for (int64_t tile = begin; tile < end; ++tile) sorter.run(tiling.segment(0, tile));
    });
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
