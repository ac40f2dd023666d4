// The streaming form of selection. A sorted batch of rows sinks through a cell's kept scores a
// block at a time, each block keeping the larger half, so any depth needs only one small network.
#include "core/network.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

template <class L>
void sink(Key<L>* batch, Key<L>* kept, int64_t depth) {
  sort_keys<kKeepBlock>(batch);
  for (Key<L>* block = kept; block < kept + depth; block += kKeepBlock) {
    if (!any_greater(batch[0], block[kKeepBlock - 1])) continue;
    Key<L> both[2 * kKeepBlock];
    for (int i = 0; i < kKeepBlock; ++i) both[i] = block[i], both[kKeepBlock + i] = batch[i];
    merge_halves<2 * kKeepBlock>(both);
    for (int i = 0; i < kKeepBlock; ++i) block[i] = both[i], batch[i] = both[kKeepBlock + i];
  }
}

template <class C>
void keep_in_tiles(const KeepLargestArgs& args, const Tiling& tiling, int64_t begin, int64_t end) {
  using L = Simd<C>;
  const Source& source = args.source;
  const ReadKeys<C> read = key_reader<C>(source);
  // An odd pitch spreads the strips of one level over the cache's sets.
  const int64_t pitch = args.depth + 1;
  Buffer<Key<L>> kept(tiling.width / L::width * pitch);
  Buffer<KeyOf<C>> staged(kKeepBlock * tiling.width), counts(tiling.width);
  for (int64_t tile = begin; tile < end; ++tile) {
    const Segment cells = tiling.segment(0, tile);
    const auto for_each_kept = [&](const auto& visit) {
      for (int64_t level = 0; level < args.depth; ++level) {
        C* values = static_cast<C*>(args.kept) + level * source.cols + cells.col;
        for (int64_t i = 0; i < cells.size; i += L::width) {
          visit(values + i, cells.size - i, kept[i / L::width * pitch + level]);
        }
      }
    };
    for_each_kept([&](C* at, int64_t size, Key<L>& key) {
      __builtin_prefetch(at + source.cols, 0, 2);
      key = value_key<L>(load_first(at, size));
    });
    fill<KeyOf<C>>(counts, tiling.width, 0);
    for (int64_t row = 0; row < source.rows; row += kKeepBlock) {
      const int64_t rows = lesser<int64_t>(kKeepBlock, source.rows - row);
      for (int64_t r = 0; r < rows; ++r) {
        const Segment next = tiling.segment(lesser(row + r + 1, source.rows - 1), tile);
        read(source, tiling.segment(row + r, tile), next, staged + r * tiling.width);
      }
      for (int64_t i = 0; i < cells.size; i += L::width) {
        Key<L> batch[kKeepBlock], observed{};
        for (int r = 0; r < kKeepBlock; ++r) {
          batch[r] = r < rows ? load(staged + r * tiling.width + i) : missing_key<L>();
          observed -= batch[r] != missing_key<L>();
        }
        store(counts + i, load(counts + i) + observed);
        sink<L>(batch, kept + i / L::width * pitch, args.depth);
      }
    }
    for (int64_t i = 0; i < cells.size; ++i) args.counts[cells.col + i] += counts[i];
    for_each_kept(
        [](C* at, int64_t size, Key<L>& key) { store_first(at, from_key<L>(key), size); });
  }
}

}  // namespace

void keep_largest(const KeepLargestArgs& args, int threads) {
  constexpr int64_t kTileBytes = 256 << 10;
  const int useful = threads_for((args.source.rows + args.depth) * args.source.cols, threads);
  visit_compute(args.source.compute, [&](auto zero) {
    using C = decltype(zero);
    const int64_t fitting = round_up(kTileBytes / sizeof(C) / args.depth + 1, Simd<C>::width);
    const Tiling tiling(args.source.cols, lesser(fitting, kSegment), Simd<C>::width, useful);
    parallel_for(tiling.count, useful, [&](int64_t begin, int64_t end, int) {
      keep_in_tiles<C>(args, tiling, begin, end);
    });
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
