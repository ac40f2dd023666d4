#include "cpu/strips.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

constexpr int64_t kTileCells = 256;
// With fewer samples than one for this many entries, a table is searched where it lies.
constexpr int64_t kEntriesForEachSample = 32;

// Replaces n keys by their counts of entries below, and writes the counts of those at most them.
template <class C, int n>
void look_up_rows(const TableStrip<C>& table, Key<Simd<C>>* keys, Key<Simd<C>>* through) {
  using L = Simd<C>;
  Real<L> scores[n];
  Key<L> places[n], tied{};
  for (int i = 0; i < n; ++i) scores[i] = from_key<L>(keys[i]);
  table.template search<false>(scores, places);
  for (int i = 0; i < n; ++i) {
    keys[i] = places[i] | (scores[i] != scores[i]);
    tied |= table.at(places[i] & (places[i] < table.counts)) == scores[i];
  }
  if (any(tied)) table.template search<true>(scores, places);
  for (int i = 0; i < n; ++i) through[i] = places[i] | (scores[i] != scores[i]);
}

template <class C>
void look_up_tiles(const LookUpArgs& args, const Tiling& tiling, int64_t begin, int64_t end) {
  using L = Simd<C>;
  using K = KeyOf<C>;
  const Source& source = args.source;
  const bool in_place = source.rows * kEntriesForEachSample < args.table.rows &&
                        args.table.rows * source.cols <= Limits<C>::key_max;
  const ReadKeys<C> read = key_reader<C>(source);
  Strips<C> tables(tiling.width, in_place ? 0 : args.table.rows);
  Strips<K> keys(tiling.width, kTableRows), through(tiling.width, kTableRows);
  Scratch<K> line;
  for (int64_t tile = begin; tile < end; ++tile) {
    const auto [_, col, size] = tiling.segment(0, tile);
    if (!in_place) tables.put_table(args.table, source.cols, {0, col, size});
    for (int64_t first = 0; first < source.rows; first += kTableRows) {
      const int64_t rows = lesser<int64_t>(kTableRows, source.rows - first);
      for (int64_t r = 0; r < rows; ++r) {
        const Segment next{lesser(first + r + 2, source.rows - 1), col, size};
        read(source, {first + r, col, size}, next, line.values);
        keys.put(r, line.values, size);
      }
      for (int64_t i = 0; i < size; i += L::width) {
        const C* const entries = in_place ? static_cast<const C*>(args.table.entries) + col + i
                                          : reinterpret_cast<const C*>(tables[i]);
        const K pitch = in_place ? static_cast<K>(source.cols) : L::width;
        const TableStrip<C> table(args.table, entries, pitch, col + i, size - i);
        int64_t r = 0;
        for (; r + kSearches <= rows; r += kSearches) {
          look_up_rows<C, kSearches>(table, keys[i] + r, through[i] + r);
        }
        for (; r < rows; ++r) look_up_rows<C, 1>(table, keys[i] + r, through[i] + r);
      }
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t i = 0, at = (first + r) * source.cols + col; i < size; i += L::width) {
          using Counts = Vector<int32_t, 4 * L::width>;
          store_first(args.below + at + i, __builtin_convertvector(keys[i][r], Counts), size - i);
          store_first(args.through + at + i, __builtin_convertvector(through[i][r], Counts),
                      size - i);
        }
      }
    }
  }
}

}  // namespace

void look_up(const LookUpArgs& args, int threads) {
  const Source& source = args.source;
  threads = threads_for(source.rows * source.cols, threads);
  visit_compute(source.compute, [&](auto zero) {
    using C = decltype(zero);
    const Tiling tiling(source.cols, kTileCells, Simd<C>::width, threads);
    parallel_for(tiling.count, threads, [&](int64_t begin, int64_t end, int) {
      look_up_tiles<C>(args, tiling, begin, end);
    });
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
