// A block's store of keys in shared memory, and its histograms, for a tile of adjacent pools.
//
// Each pool has a team of its own, or else the pools lie side by side and the block is one team.
// Either way each of a thread's columns stays in one pool, so its sums lie in registers.
#pragma once

#include <type_traits>

#include "cuda/window_search.cuh"

namespace cpfast::cuda {

// What a store is filled with. The first two keep each thread's patches as they come. The last
// keeps only the keys inside the windows, in kLists interleaved lists that the slots take in turn.
enum class Contents { sample, everything, windows };

struct Stored {
  int entries;    // This thread's share of the store ends here.
  bool complete;  // If not, the keys that found no room have gone straight to the histograms.
};

template <class C, bool weighted>
class WindowTile {
  static constexpr int width = kWidth<C>;
  static constexpr int patch_entries = kBlock * kPieces * width;
  // The pools that a thread's columns can lie in.
  static constexpr int own_pools = weighted ? 1 : width;

 public:
  using W = std::conditional_t<weighted, Count, unsigned>;

  CPFAST_DEVICE WindowTile(const SelectPooledArgs& args, const WindowShape& shape)
      : args_(args), shape_(shape), layout_(sizeof(C), weighted, shape.slots, shape.patches) {
    static_assert(sizeof(Tally<C, W>) == tally_bytes(sizeof(C), sizeof(W)));
    for (int byte = kPieceBytes * thread(); byte < layout_.keys; byte += kPieceBytes * kBlock) {
      *at<Piece<unsigned>>(byte) = {};
    }
  }

  CPFAST_DEVICE Tally<C, W>& tally(int slot) const { return *at<Tally<C, W>>(layout_.tally(slot)); }

  // Reads the block's part, or a sample of it, and adds to each Tally's sums.
  CPFAST_DEVICE Stored fill(Contents contents) const {
    const Team team = own_team();
    const Slots slots = patch_slots(team.cols.begin - team.cols.origin);
    Sums sums[own_pools] = {};
    int step = 0;
    const bool sampling = contents == Contents::sample;
    for_each_patch<C>(shape_.grid, sampling ? sample_team() : team, [&](Patch<C> patch) {
      if (sampling) patch = sample_patch(step);
      patch.row = unhoisted(patch.row);
      patch.row_step = unhoisted(patch.row_step);
      patch.col_step = unhoisted(patch.col_step);
      const bool lean = shape_.lean && patch.has(0, 0);
      const Keys keys = lean ? lean_keys_of(args_.source, patch) : keys_of(args_.source, patch);
      const Weights weights = weights_of(team.cols.tile, patch);
      for_each_entry<C>([&](int i, int j) {
        add_if(keys(i, j) != missing_key<OneLane<C>>(), sums[j % own_pools].observed,
               weights(i, j));
      });
      if (contents == Contents::windows) {
        keep_inside(keys, weights, lists_at(slots, step), sums);
      } else {
        keep_all(keys, weights, step, sums[0]);
      }
      ++step;
    });
    add_sums(contents, slots, sums);
    return contents == Contents::windows ? level_lists() : Stored{step * patch_entries, true};
  }

  CPFAST_DEVICE int store_bytes() const { return layout_.end - layout_.keys; }

  // Copies the lists to a store in global memory.
  CPFAST_DEVICE void save(void* saved, int entries) const {
    for (int entry = entry_at(0, 0); entry < entries; entry += kBlock * width) {
      key_piece(saved, entry) = key_piece(store(), entry);
      if (weighted) weight_piece(saved, entry) = weight_piece(store(), entry);
    }
  }

  // Fills the lists with those keys of a saved store that are still inside their windows.
  CPFAST_DEVICE Stored refill(void* saved, int entries) const {
    Sums unused[own_pools] = {};
#pragma unroll 1
    for (int step = 0; entry_at(step, 0) < entries; ++step) {
      Keys keys;
      Weights weights = unit_weights();
      for_each_entry<C>([&](int i, int j) { keys(i, j) = missing_key<OneLane<C>>(); });
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        if (entry_at(step, i) >= entries) continue;
        keys.piece[i] = key_piece(saved, entry_at(step, i));
        if (weighted) weights.piece[i] = weight_piece(saved, entry_at(step, i));
      }
      keep_inside(keys, weights, stored_lists(), unused);
    }
    return level_lists();
  }

  // Adds the stored keys to the histograms.
  CPFAST_DEVICE void count(Contents contents, int entries) const {
    for_each_stored(contents, entries,
                    [&](const Column& column, const Window<C>& window, Tally<C, W>& own) {
                      const int shift = window.shift();
#pragma unroll
                      for (int i = 0; i < kPieces; ++i) {
                        const unsigned bin = window.bin(column.keys[i], shift);
                        if (!weighted) {
                          add(own.bins[bin], 1);
                        } else if (bin < kBins) {
                          add(own.bins[bin], weight_at(column.entry + i * kBlock * width));
                        }
                      }
                    });
  }

  // Lists the stored keys that are inside their windows, which must be few.
  CPFAST_DEVICE void list_finalists(Contents contents, int entries) const {
    for_each_stored(contents, entries,
                    [&](const Column& column, const Window<C>& window, Tally<C, W>& own) {
                      auto nearest = window.offset(column.keys[0]);
#pragma unroll
                      for (int i = 1; i < kPieces; ++i)
                        nearest = lesser(nearest, window.offset(column.keys[i]));
                      if (nearest > window.offset(window.hi)) return;
#pragma unroll
                      for (const KeyOf<C> key : column.keys) {
                        if (window.holds(key))
                          own.finalists()[atomicAdd(&own.search.listed, 1u)] = key;
                      }
                    });
  }

 private:
  using Keys = Values<KeyOf<C>>;
  struct Slots {
    int of[width];
  };
  struct alignas(sizeof(W) * 2) WeightPiece {
    W at[width];
  };
  struct Weights {
    WeightPiece piece[kPieces];
    CPFAST_DEVICE W operator()(int i, int j) const { return piece[i].at[j]; }
  };
  // Where all keys are kept, `inside` counts them without their weights.
  struct Sums {
    W observed, inside, above;
  };
  // One key from each piece of a stored patch.
  struct Column {
    KeyOf<C> keys[kPieces];
    int entry;  // of the first
  };

  template <class T>
  static CPFAST_DEVICE T* at(int byte) {
    return reinterpret_cast<T*>(block_memory + byte);
  }

  static CPFAST_DEVICE int entry_at(int step, int piece) {
    return ((step * kPieces + piece) * kBlock + thread()) * width;
  }
  CPFAST_DEVICE void* store() const { return at<char>(layout_.keys); }
  static CPFAST_DEVICE Piece<KeyOf<C>>& key_piece(void* store, int entry) {
    return *reinterpret_cast<Piece<KeyOf<C>>*>(static_cast<KeyOf<C>*>(store) + entry);
  }
  CPFAST_DEVICE WeightPiece& weight_piece(void* store, int entry) const {
    char* const weights = static_cast<char*>(store) + (layout_.weights - layout_.keys);
    return *reinterpret_cast<WeightPiece*>(weights + entry * sizeof(W));
  }
  CPFAST_DEVICE W& weight_at(int entry) const { return at<W>(layout_.weights)[entry]; }
  CPFAST_DEVICE void put(int entry, KeyOf<C> key, W weight) const {
    at<KeyOf<C>>(layout_.keys)[entry] = key;
    if (weighted) weight_at(entry) = weight;
  }
  static CPFAST_DEVICE unsigned& length_of(int list) { return at<unsigned>(0)[list]; }
  CPFAST_DEVICE unsigned list_room() const { return shape_.patches * (patch_entries / kLists); }

  static CPFAST_DEVICE void add(W& sum, W weight) {
    if constexpr (weighted) {
      // In two words with a carry, because a 64-bit atomic in shared memory is a retry loop.
      unsigned* const words = reinterpret_cast<unsigned*>(&sum);
      const unsigned low = static_cast<unsigned>(weight), before = atomicAdd(words, low);
      const unsigned high = static_cast<unsigned>(weight >> 32) + (before + low < low);
      if (high) atomicAdd(words + 1, high);
    } else {
      atomicAdd(&sum, weight);
    }
  }

  CPFAST_DEVICE bool side_by_side() const { return !weighted && shape_.side_by_side; }

  // The thread's team within the block, and its place in that: as a lane, and in pieces and rows.
  CPFAST_DEVICE int team_number() const { return thread() >> (__ffs(shape_.grid.lanes) - 1); }
  CPFAST_DEVICE int lane() const { return thread() & (shape_.grid.lanes - 1); }
  CPFAST_DEVICE int x() const { return thread() & (shape_.grid.across - 1); }
  CPFAST_DEVICE int y() const { return lane() >> (__ffs(shape_.grid.across) - 1); }
  CPFAST_DEVICE int tall() const { return shape_.grid.lanes >> (__ffs(shape_.grid.across) - 1); }
  CPFAST_DEVICE Team own_team() const {
    const int teams = side_by_side() ? 1 : shape_.slots;
    return team_at(shape_.grid, int64_t{block()} * teams + team_number(), lane());
  }

  // For a part that begins this far into its tile. A column outside has no score, and any slot.
  CPFAST_DEVICE Slots patch_slots(int64_t first_col) const {
    const unsigned col = static_cast<unsigned>(first_col) + x() * width;
    Slots slots;
#pragma unroll
    for (int j = 0; j < width; ++j) {
      const unsigned slot =
          side_by_side() ? (col + j) * shape_.group_reciprocal >> 16 : team_number();
      slots.of[j] = slot & (shape_.slots - 1);
    }
    return slots;
  }

  // List number n belongs to slot n % slots. The lanes that share a slot take different lists, and
  // move on at each step so that those fill evenly.
  CPFAST_DEVICE Slots lists_at(Slots slots, int step) const {
    const unsigned turn = (side_by_side() ? y() : thread()) + step;
#pragma unroll
    for (int& slot : slots.of) slot = (turn * shape_.slots + slot) % kLists;
    return slots;
  }

  // The lists that this thread's pieces of the store lie across.
  static CPFAST_DEVICE Slots stored_lists() {
    Slots lists;
#pragma unroll
    for (int j = 0; j < width; ++j) lists.of[j] = thread() * width % kLists + j;
    return lists;
  }

  // Calls visit(column, window, tally) for this thread's share of the store.
  template <class Visit>
  CPFAST_DEVICE void for_each_stored(Contents contents, int entries, Visit visit) const {
    Slots slots = contents == Contents::windows ? stored_lists() : patch_slots(0);
#pragma unroll
    for (int& slot : slots.of) slot &= shape_.slots - 1;
    Window<C> windows[width];
#pragma unroll
    for (int j = 0; j < width; ++j) windows[j] = tally(slots.of[j]).search.window;
#pragma unroll 1
    for (int entry = thread() * width; entry < entries; entry += patch_entries) {
      // All are read first, or each read would wait for the atomics before it.
      Keys keys;
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        keys.piece[i] = key_piece(store(), entry + i * kBlock * width);
#pragma unroll
      for (int j = 0; j < width; ++j) {
        const Column column{{keys(0, j), keys(1, j), keys(2, j), keys(3, j)}, entry + j};
        visit(column, windows[j], tally(slots.of[j]));
      }
    }
  }

  // A team whose every thread has as many patches as the sample.
  CPFAST_DEVICE Team sample_team() const {
    Team team{};
    team.lane = lane();
    team.rows.end = shape_.sample.patches * tall() * (shape_.grid.along_row ? 1 : kPieces);
    team.cols.end = shape_.grid.across * width;
    return team;
  }

  // Multiples of two irrational numbers spread the draws evenly, and in step with no period.
  CPFAST_DEVICE Patch<C> sample_patch(int step) const {
    const Team team = own_team();
    constexpr unsigned golden_ratio = 0x9E3779B9, root_of_two = 0x6A09E667;
    const Sample& sample = shape_.sample;
    const unsigned draw = side_by_side() ? step * tall() + y() : step * shape_.grid.lanes + lane();
    const int64_t row = uint64_t{draw * golden_ratio} * sample.rows >> 32;
    const int64_t col = uint64_t{draw * root_of_two} * sample.cols >> 32;
    return {team.rows.begin + row, team.cols.begin + (side_by_side() ? x() : col) * width,
            sample.row_step,       sample.col_step,
            team.rows.end,         team.cols.end};
  }

  static CPFAST_DEVICE Weights unit_weights() {
    Weights weights;
    for_each_entry<C>([&](int i, int j) { weights.piece[i].at[j] = 1; });
    return weights;
  }

  CPFAST_DEVICE Weights weights_of(int64_t group, const Patch<C>& patch) const {
    Weights weights = unit_weights();
    if (weighted && args_.cell_weights) {
      const int64_t* const first = args_.cell_weights + patch.col;
      const bool in_pairs =
          !patch.ragged && are_aligned(reinterpret_cast<const char*>(first), 0, kPieceBytes);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const int64_t* const cells = first + i * patch.col_step;
        if (i > 0 && patch.col_step == 0) {
          weights.piece[i] = weights.piece[0];
        } else if (in_pairs && patch.has(i, 0)) {
          weights.piece[i] = *reinterpret_cast<const WeightPiece*>(cells);
        } else {
#pragma unroll
          for (int j = 0; j < width; ++j) {
            if (patch.has(i, j)) weights.piece[i].at[j] = __ldg(cells + j);
          }
        }
      }
    }
    if (weighted && args_.row_weights) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const int64_t* const row = args_.row_weights + patch.row_of(i) * shape_.groups + group;
        const W factor = patch.has(i, 0) ? __ldg(row) : 0;
#pragma unroll
        for (W& weight : weights.piece[i].at) weight *= factor;
      }
    }
    return weights;
  }

  CPFAST_DEVICE void keep_all(const Keys& keys, Weights weights, int step, Sums& sums) const {
    for_each_entry<C>([&](int i, int j) {
      // Only the observed weight is known to fit in 64 bits.
      if (keys(i, j) == missing_key<OneLane<C>>()) weights.piece[i].at[j] = 0;
      if (weighted) sums.inside += keys(i, j) != missing_key<OneLane<C>>();
    });
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      key_piece(store(), entry_at(step, i)) = keys.piece[i];
      if (weighted) weight_piece(store(), entry_at(step, i)) = weights.piece[i];
    }
  }

  CPFAST_DEVICE void keep_inside(const Keys& keys, const Weights& weights, const Slots& lists,
                                 Sums (&sums)[own_pools]) const {
#pragma unroll
    for (int j = 0; j < width; ++j) {
      const int list = lists.of[j];
      Tally<C, W>& own = tally(list & (shape_.slots - 1));
      const Window<C> window = own.search.window;
      Sums& sum = sums[j % own_pools];
      unsigned count = 0;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        add_if(keys(i, j) > window.hi, sum.above, weights(i, j));
        add_if(window.holds(keys(i, j)), count, 1u);
        if (weighted) add_if(window.holds(keys(i, j)), sum.inside, weights(i, j));
      }
      if (!weighted) sum.inside += count;
      const unsigned length = atomicAdd(&length_of(list), count);
      if (length + count <= list_room()) {
        int entry = length * kLists + list;
#pragma unroll
        for (int i = 0; i < kPieces; ++i) {
          if (!window.holds(keys(i, j))) continue;
          put(entry, keys(i, j), weights(i, j));
          entry += kLists;
        }
        continue;
      }
#pragma unroll 1
      for (unsigned place = length; place < list_room(); ++place) {
        put(place * kLists + list, missing_key<OneLane<C>>(), 0);
      }
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        if (!window.holds(keys(i, j))) continue;
        add(own.bins[window.bin(keys(i, j), window.shift())], weights(i, j));
      }
    }
  }

  CPFAST_DEVICE void add_sums(Contents contents, const Slots& slots,
                              Sums (&sums)[own_pools]) const {
    // Lanes whose numbers differ only in these bits have the same slots.
    const unsigned alike =
        (side_by_side() ? kWarp - lesser(shape_.grid.across, kWarp) : shape_.grid.lanes - 1) %
        kWarp;
    const bool windows = contents == Contents::windows;
#pragma unroll 1
    for (unsigned flips = alike; flips; flips &= flips - 1) {
      const auto gather = [&](W& sum) { sum += __shfl_xor_sync(kAllLanes, sum, flips & -flips); };
#pragma unroll
      for (int j = 0; j < own_pools; ++j) gather(sums[j].observed);
      if (!windows && !weighted) continue;
#pragma unroll
      for (int j = 0; j < own_pools; ++j) gather(sums[j].inside), gather(sums[j].above);
    }
    if (thread() & alike) return;
#pragma unroll
    for (int j = 0; j < own_pools; ++j) {
      Tally<C, W>& own = tally(slots.of[j]);
      add(own.observed, sums[j].observed);
      if (windows) {
        add(own.below, sums[j].observed - sums[j].inside - sums[j].above);
        add(own.above, sums[j].above);
      } else if (contents == Contents::sample) {
        const W count = weighted ? sums[j].inside : sums[j].observed;
        atomicAdd(&own.search.listed, static_cast<unsigned>(count));
      }
    }
  }

  // Pads the lists with missing keys to whole patches, and resets their lengths.
  CPFAST_DEVICE Stored level_lists() const {
    static_assert(kLists == kWarp);
    const int list = thread() % kLists;
    __syncthreads();
    const unsigned length = length_of(list);
    const unsigned longest =
        combine_lanes(length, kLists, [](auto a, auto b) { return greater(a, b); });
    const int entries = lesser(longest, list_room()) * kLists;
    const int end = (entries + patch_entries - 1) / patch_entries * patch_entries;
#pragma unroll 1
    for (int entry = lesser(length, list_room()) * kLists + thread(); entry < end;
         entry += kBlock) {
      put(entry, missing_key<OneLane<C>>(), 0);
    }
    __syncthreads();
    if (thread() < kLists) length_of(list) = 0;
    return {entries, longest <= list_room()};
  }

  const SelectPooledArgs& args_;
  const WindowShape& shape_;
  const WindowLayout layout_;
};

}  // namespace cpfast::cuda
