// Selection of any rank, in one pass over memory.
//
// The pass turns each score of a tile into a byte, and the bytes stay in the cache. Counting them
// finds the byte of each cell's answer. The few scores with that byte are read again and ranked.
#include "cpu/batch.h"
#include "cpu/byte_window.h"
#include "cpu/operations.h"
#include "cpu/ranking.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

// One row of a strip, which is this many adjacent cells. Bytes have their top bit flipped, because
// processors compare signed numbers.
using Bytes = Vector<int8_t>;
constexpr int kStripCells = kVectorBytes;

// A strip is kParts vectors of scores. Vector p takes the p-th byte of each of their lanes.
template <class C>
struct Strip {
  using L = Simd<C>;
  using Words = Vector<typename Limits<C>::Unsigned>;
  static constexpr int kParts = sizeof(C);

  static int cell_of(int byte) { return byte % kParts * L::width + byte / kParts; }
  static int byte_of(int cell) { return cell % L::width * kParts + cell / L::width; }
};

// Fetches a tile some way ahead of where it is read. After a batch's last cell comes the next
// batch's first, which the processor's own prefetcher cannot know.
class Lookahead {
 public:
  Lookahead(const Source& source, const Segment& batch)
      : operands_{{source.truth, batch}, {source.pred, batch}, {source.scale, batch}},
        size_(batch.size),
        distance_(lesser(size_, kDistance)) {}

  template <int operands, int bytes>
  CPFAST_INLINE void prefetch_strip(int64_t cell) const {
    const bool wraps = cell + distance_ >= size_;
    const int64_t ahead = cell + distance_ - (wraps ? size_ : 0);
#pragma GCC unroll 3
    for (int k = 0; k < operands; ++k) {
      const Rows& rows = operands_[k];
      const char* first = rows.first + ahead * rows.right + (wraps ? kBatchRows * rows.down : 0);
#pragma GCC unroll 4
      for (int r = 0; r < kBatchRows; ++r) {
#pragma GCC unroll 8
        for (int line = 0; line < kStripCells * bytes; line += 64) {
          __builtin_prefetch(first + r * rows.down + line);
        }
      }
    }
  }

 private:
  struct Rows {
    Rows(const Matrix& matrix, const Segment& batch)
        : first(address_of(matrix, batch.row, batch.col)),
          down(matrix.row_stride * element_size(matrix.dtype)),
          right(matrix.col_stride * element_size(matrix.dtype)) {}
    const char* first;
    int64_t down, right;
  };
  static constexpr int64_t kDistance = 64;  // in cells
  Rows operands_[3];
  int64_t size_, distance_;
};

template <class C>
struct TileView {
  Lookahead lookahead;
  int64_t first;  // the segment's place in the tile
  const ByteWindow<C>* windows;
  KeyOf<C>* observed;
  Bytes* bytes;   // of the first strip, from the batch's row on
  int64_t pitch;  // from one strip's bytes to the next's
};

// score(r, first, offset) gives the vector at that offset in the strip that starts at `first`, in
// the batch's row r. done(cell) follows a vector's last row.
template <class C, class Scores, class Done>
CPFAST_INLINE void write_bytes(int64_t size, const TileView<C>& tile, const Scores& score,
                               const Done& done) {
  using L = Simd<C>;
  using Words = typename Strip<C>::Words;
  const Words lowest = bit_cast<Words>(Real<L>{} + kByteZero<C>);
  const ByteWindow<C>* windows = tile.windows;
  Bytes* to = tile.bytes;
  for (int64_t first = 0; first < size; first += kStripCells, to += tile.pitch) {
    Words packed[kBatchRows] = {};
#pragma GCC unroll 8
    for (int part = 0; part < Strip<C>::kParts; ++part, ++windows) {
      if (first + part * L::width >= size) break;
      const ByteWindow<C> window{windows->gain, windows->offset};
#pragma GCC unroll 4
      for (int r = 0; r < kBatchRows; ++r) {
        const Key<L> place = window.place(score(r, first, part * L::width));
        packed[r] ^= (bit_cast<Words>(place) << 8 * part) ^ (lowest << 8 * part);
      }
      done(first + part * L::width);
    }
#pragma GCC unroll 4
    for (int r = 0; r < kBatchRows; ++r) to[r] = bit_cast<Bytes>(packed[r]) ^ INT8_MIN;
  }
}

// `observed` starts as if no score were missing.
template <class C, class Tag>
void write_batch(const Batch<C> batch, int64_t size, const TileView<C> tile) {
  using L = Simd<C>;
  Key<L> observed{};
  const auto score = [&](int r, int64_t first, int offset) {
    constexpr int operands = Tag::score == Score::value ? 1 : 2 + Tag::scaled;
    if (r + offset == 0)
      tile.lookahead.template prefetch_strip<operands, sizeof(C)>(tile.first + first);
    const Key<L> key = batch.template key<Tag>(r, first + offset, observed);
    // An absolute error's key has the error's own bits, and a missing one has those of -0.
    return Tag::score == Score::absolute ? bit_cast<Real<L>>(key) : from_key<L>(key);
  };
  write_bytes(size, tile, score, [&](int64_t i) {
    store(tile.observed + i, load(tile.observed + i) + observed - kBatchRows);
    observed = Key<L>{};
  });
}

// Returns false if the batch is not plain or has a NaN, and is still to be written.
template <class C, class T>
bool write_plain(const Source& source, const Segment& segment, const TileView<C> tile) {
  using L = Simd<C>;
  if (segment.size % L::width || !PlainBatch<C, T>::serves(source, segment)) return false;
  const PlainBatch<C, T> batch(source, segment);
  Key<L> largest{};
  const auto score = [&](int r, int64_t first, int offset) {
    if (r + offset == 0) tile.lookahead.template prefetch_strip<2, sizeof(T)>(tile.first + first);
    const Key<L> key = batch.key(r, first + offset);
    largest = greater(largest, key);
    return bit_cast<Real<L>>(key);
  };
  write_bytes(segment.size, tile, score, [](int64_t) {});
  return !any_greater(largest, bit_cast<Key<L>>(infinity<L>()));
}

// Where a strip's answers lie.
template <class C>
struct Bins {
  using L = Simd<C>;
  Bytes byte;
  Key<L> size[Strip<C>::kParts];  // the scores with that byte; 0 where no answer is needed
  Key<L> rank[Strip<C>::kParts];  // the answer's among them
  bool open;                      // whether some are still to be found
};

// The answer's byte is the largest that has fewer scores below it than the rank. The rows are
// padded to whole batches with the highest byte.
template <class C>
Bins<C> find_bins(const Bytes* bytes, int64_t rows, const Key<Simd<C>>* ranks) {
  using L = Simd<C>;
  using Words = typename Strip<C>::Words;
  using Counts = Vector<uint8_t>;
  constexpr int kParts = Strip<C>::kParts, kCountedAtOnce = 252;
  Key<L> below[kParts] = {}, through[kParts];
  fill(through, kParts, Key<L>{} + static_cast<KeyOf<C>>(rows));
  Words found{};
  for (int bit = 7; bit >= 0; --bit) {
    const Bytes trial = bit_cast<Bytes>(bit_cast<Counts>(found) | (Counts{} + 1) << bit) ^ INT8_MIN;
    Words sums[kParts] = {};
    for (int64_t first = 0; first < rows; first += kCountedAtOnce) {
      Counts counts[kBatchRows] = {};
      const Bytes* const end = bytes + lesser(rows, first + kCountedAtOnce);
      for (const Bytes* row = bytes + first; row < end; row += kBatchRows) {
        for (int r = 0; r < kBatchRows; ++r) counts[r] -= bit_cast<Counts>(row[r] < trial);
      }
      const Words all = bit_cast<Words>(counts[0] + counts[1] + counts[2] + counts[3]);
      for (int p = 0; p < kParts; ++p) sums[p] += (all >> 8 * p) & 0xff;
    }
    for (int p = 0; p < kParts; ++p) {
      const Key<L> count = bit_cast<Key<L>>(sums[p]), higher = count < ranks[p];
      found |= bit_cast<Words>(higher & 1) << (8 * p + bit);
      below[p] = higher ? count : below[p];
      through[p] = higher ? through[p] : count;
    }
  }
  Bins<C> bins{};
  bins.byte = bit_cast<Bytes>(found) ^ INT8_MIN;
  for (int p = 0; p < kParts; ++p) {
    bins.size[p] = (through[p] - below[p]) & (ranks[p] > 0);
    bins.rank[p] = ranks[p] - below[p];
  }
  return bins;
}

template <class C>
class ByteSelector {
  using L = Simd<C>;
  using K = KeyOf<C>;
  static constexpr int kParts = Strip<C>::kParts;

 public:
  ByteSelector(const SelectArgs& args, int64_t widest)
      : args_(args),
        source_(args.source),
        pitch_(round_up(source_.rows, kBatchRows) + 2),
        capacity_(source_.rows * 3 / 2 + 8 * kStripCells),
        finder_(args, lesser(widest, kSegment)),
        reader_(source_),
        windows_(widest / L::width),
        observed_(widest / L::width),
        bytes_(widest / kStripCells * pitch_),
        bins_(widest / kStripCells),
        hits_(source_.rows + 1),
        entries_(capacity_),
        keys_(capacity_ + L::width) {}

  void run(const Segment& cells) {
    cells_ = cells;
    strips_ = ceil_div(cells.size, kStripCells);
    for (int64_t i = 0; i < cells.size; i += kSegment) {
      finder_.find({0, cells.col + i, lesser(kSegment, cells.size - i)}, windows_ + i / L::width);
    }
    write_tile();
    for (int64_t i = 0; i < cells.size; ++i) args_.counts[cells.col + i] = lane(observed_, i);
    for (int r = 0; r < args_.rank_count; ++r) {
      values_ = static_cast<C*>(args_.values) + r * source_.cols + cells.col;
      for (int64_t strip = 0; strip < strips_; ++strip) {
        find_answers_bins(strip, args_.ranks[r]);
        rank_candidates(strip);
      }
      for_open_runs([&](int64_t first, int64_t size) { settle_ties(first, size); });
      const SelectArgs one_rank{source_, 1, {args_.ranks[r]}, values_ - cells.col, args_.counts};
      for_open_runs([&](int64_t first, int64_t size) {
        select_by_bisection(one_rank, cells.col + first, size, 1);
      });
    }
  }

 private:
  // The bytes of a strip's row that are their cells' answers'.
  struct Hit {
    int64_t row;
    uint64_t bytes;
  };

  static K& lane(Key<L>* vectors, int64_t cell) { return reinterpret_cast<K*>(vectors)[cell]; }

  // Calls visit(first cell, cells) for each run of strips that still lack an answer, a segment at
  // most.
  template <class Visit>
  void for_open_runs(const Visit& visit) {
    for (int64_t begin = 0, end = 0; begin < strips_; begin = end = greater(end, begin + 1)) {
      while (end < strips_ && (end - begin) * kStripCells < kSegment && bins_[end].open) ++end;
      const int64_t first = begin * kStripCells;
      if (end > begin) visit(first, lesser(end * kStripCells, cells_.size) - first);
    }
  }

  void write_tile() {
    const auto write = visit_score(source_, [](auto tag) { return write_batch<C, decltype(tag)>; });
    const int64_t rows = round_up(source_.rows, kBatchRows);
    fill<Key<L>>(observed_, ceil_div(cells_.size, L::width), Key<L>{} + static_cast<K>(rows));
    bool plain = true;
    for (int64_t row = 0; row < rows; row += kBatchRows) {
      const Lookahead lookahead(source_, {row, cells_.col, cells_.size});
      for (int64_t i = 0; i < cells_.size; i += kSegment) {
        const Segment segment{row, cells_.col + i, lesser(kSegment, cells_.size - i)};
        const TileView<C> tile{lookahead,
                               i,
                               windows_ + i / L::width,
                               &lane(observed_, i),
                               bytes_ + i / kStripCells * pitch_ + row,
                               pitch_};
        if (plain && write_plain<C, C>(source_, segment, tile)) continue;
        if constexpr (sizeof(C) == sizeof(float)) {
          if (plain && write_plain<C, uint16_t>(source_, segment, tile)) continue;
        }
        plain = false;  // One missing truth is seldom the last.
        write(reader_.read(segment), segment.size, tile);
      }
    }
    for (int64_t strip = 0; strip < strips_; ++strip) {
      fill(bytes_ + strip * pitch_ + source_.rows, rows - source_.rows, Bytes{} + INT8_MAX);
    }
  }

  void find_answers_bins(int64_t strip, const Rank& rule) {
    const int64_t first = strip * kStripCells, rows = source_.rows;
    // Missing scores sort first, so they add to the rank. Zero stands for one out of reach.
    Key<L> ranks[kParts] = {};
    for (int cell = 0; cell < lesser<int64_t>(kStripCells, cells_.size - first); ++cell) {
      const int64_t count = lane(observed_, first + cell);
      const int64_t rank = count == 0 ? 1 : rank_among(rule, count);
      lane(ranks, cell) = static_cast<K>(rank <= count ? rank + rows - count : 0);
      values_[first + cell] = unreachable_value<C>(count);
    }
    bins_[strip] = find_bins<C>(bytes_ + strip * pitch_, rows, ranks);
  }

  // Leaves the strip open if its candidates are too many to read one by one.
  void rank_candidates(int64_t strip) {
    const int64_t first = strip * kStripCells;
    Bins<C>& bins = bins_[strip];
    int64_t starts[kStripCells], ends[kStripCells], total = 0;
    uint64_t wanted = 0;
    for (int cell = 0; cell < kStripCells; ++cell) {
      starts[cell] = ends[cell] = total;
      total += lane(bins.size, cell);
      wanted |= uint64_t{lane(bins.size, cell) > 0} << Strip<C>::byte_of(cell);
    }
    bins.open = total > capacity_;
    if (bins.open || total == 0) return;

    const Bytes *bytes = bytes_ + strip * pitch_, answers = bins.byte;
    Hit* hit = hits_;
    for (int64_t row = 0, rows = source_.rows; row < rows; ++row) {
      const uint64_t equal = equal_bits(bytes[row], answers) & wanted;
      *hit = {row, equal};
      hit += equal != 0;
    }
    // A row is taken again until its bits are used up, which leaves no branch to mispredict.
    hit = hits_;
    for (int64_t i = 0; i < total; ++i) {
      const int cell = Strip<C>::cell_of(__builtin_ctzll(hit->bytes));
      entries_[ends[cell]++] = {hit->row, cells_.col + first + cell};
      hit->bytes &= hit->bytes - 1;
      hit += hit->bytes == 0;
    }
    read_keys_at<C>(source_, entries_, total, keys_);
    // From the last cell, because ranking may overwrite what follows its keys.
    for (int cell = kStripCells - 1; cell >= 0; --cell) {
      if (const int64_t size = ends[cell] - starts[cell]) {
        const K key = key_of_rank<C>(keys_ + starts[cell], size, lane(bins.rank, cell));
        values_[first + cell] = from_key<OneLane<C>>(key);
      }
    }
  }

  // Many scores with one byte are usually all equal, which one more pass shows.
  void settle_ties(int64_t first, int64_t size) {
    const int64_t vectors = ceil_div(size, L::width), col = cells_.col + first;
    const ByteWindow<C>* const windows = windows_ + first / L::width;
    Bins<C>* const bins = bins_ + first / kStripCells;
    Buffer<Key<L>> storage(4 * vectors);
    Key<L>*const keys = storage, *const places = keys + vectors;
    Key<L>*const least = places + vectors, *const most = least + vectors;
    for (int64_t v = 0; v < vectors; ++v) {
      const Key<L> bytes = bit_cast<Key<L>>(bins[v / kParts].byte ^ INT8_MIN);
      places[v] = bit_cast<Key<L>>(Real<L>{} + kByteZero<C>) + (bytes >> v % kParts * 8 & 0xff);
      least[v] = Key<L>{} + Limits<C>::key_max;
      most[v] = missing_key<L>();
    }
    const ReadKeys<C> read = key_reader<C>(source_);
    const int64_t ahead = ceil_div(2048, size * sizeof(C));
    for (int64_t row = 0; row < source_.rows; ++row) {
      read(source_, {row, col, size}, {lesser(row + ahead, source_.rows - 1), col, size},
           &lane(keys, 0));
      for (int64_t v = 0; v < vectors; ++v) {
        const Key<L> key = keys[v];
        const auto inside =
            (windows[v].place(from_key<L>(key)) == places[v]) & (key > missing_key<L>());
        least[v] = inside ? lesser(least[v], key) : least[v];
        most[v] = inside ? greater(most[v], key) : most[v];
      }
    }
    for (int64_t cell = 0; cell < size; ++cell) {
      K& candidates = lane(bins[cell / kStripCells].size, cell % kStripCells);
      if (candidates == 0 || lane(least, cell) != lane(most, cell)) continue;
      values_[first + cell] = from_key<OneLane<C>>(lane(most, cell));
      candidates = 0;
    }
    for (int64_t cell = 0; cell < size; cell += kStripCells) {
      rank_candidates((first + cell) / kStripCells);
    }
  }

  const SelectArgs& args_;
  const Source& source_;
  const int64_t pitch_;     // a little over the rows, so that strips do not share their cache sets
  const int64_t capacity_;  // the most candidates of a strip that are read one by one
  WindowFinder<C> finder_;
  BatchReader<C> reader_;
  Buffer<ByteWindow<C>> windows_;
  Buffer<Key<L>> observed_;
  Buffer<Bytes> bytes_;
  Buffer<Bins<C>> bins_;
  Buffer<Hit> hits_;
  Buffer<Entry> entries_;
  Buffer<K> keys_;
  Segment cells_{};
  int64_t strips_ = 0;
  C* values_ = nullptr;  // the tile's, for the rank at hand
};

}  // namespace

void select_by_bytes(const SelectArgs& args, int threads) {
  // A tile's bytes should stay in cache, yet each row of it be long enough to stream from memory.
  constexpr int64_t kTileBytes = 10 << 20, kTileCells = 2048;
  const int64_t fitting = round_up(kTileBytes / args.source.rows + 1, kStripCells);
  const Tiling tiling(args.source.cols, lesser(fitting, kTileCells), kStripCells, threads);
  visit_compute(args.source.compute, [&](auto zero) {
    parallel_for(tiling.count, threads, [&](int64_t begin, int64_t end, int) {
      ByteSelector<decltype(zero)> selector(args, tiling.width);
      for (int64_t tile = begin; tile < end; ++tile) selector.run(tiling.segment(0, tile));
    });
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
