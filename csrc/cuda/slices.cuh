// A warp's tile of 16 points, in slices of 16 channels that lie in its registers as the sums of
// mma.cuh do. Each point is a row of those products, so none can spoil another.
//
// A lane has two points, and every fourth channel from lane % 4 on. The weights' columns are
// ordered to match, so a lane's sums are its share of the next product's left side, with no
// exchange.
#pragma once

#include <type_traits>

#include "cuda/mma.cuh"
#include "cuda/patch.cuh"

namespace cpfast::cuda {

constexpr int kTilePoints = 16;
constexpr int kSlice = 16;
constexpr int kColumns = 8;  // of one product

using Quad = Piece<float>;

// A lane's share of a slice.
struct Slice {
  float values[8];

  // The lane's channel i, which is the slice's 4 * i + lane % 4.
  CPFAST_DEVICE float& operator()(int i, int point) { return values[index(i, point)]; }
  CPFAST_DEVICE float operator()(int i, int point) const { return values[index(i, point)]; }
  static CPFAST_DEVICE int index(int i, int point) { return i / 2 * 4 + point * 2 + i % 2; }
};

CPFAST_DEVICE int lane_index() { return threadIdx.x % kWarp; }
CPFAST_DEVICE int first_channel() { return threadIdx.x % 4; }
CPFAST_INLINE int slices_in(int channels) { return (channels + kSlice - 1) / kSlice; }

template <int count, class Visit>
CPFAST_DEVICE void unrolled(Visit visit) {
#pragma unroll
  for (int i = 0; i < count; ++i) visit(i);
}

// Calls visit(s) for the slices that hold `width` channels, of which there is at least one.
template <int kSlices, class Visit>
CPFAST_DEVICE void for_each_slice(int width, Visit visit) {
#pragma unroll
  for (int s = 0; s < kSlices; ++s) {
    if (s > 0 && s * kSlice >= width) return;
    visit(s);
  }
}

template <class Visit>
CPFAST_DEVICE void for_each_value(Visit visit) {
  unrolled<4>([&](int i) { visit(i, 0), visit(i, 1); });
}

// Where a lane's values lie in a field [rows, width, points].
struct Tile {
  unsigned row, points;
  unsigned first;  // the lane's first point
  bool paired;     // its points are adjacent and aligned, and otherwise they are 8 apart

  CPFAST_DEVICE Tile(unsigned row, unsigned points, unsigned start, bool paired)
      : row(row), points(points), first(start + lane_index() / 4 * (1 + paired)), paired(paired) {}

  CPFAST_DEVICE unsigned point(int which) const { return first + which * (paired ? 1 : 8); }

  // Reads channels from `start` on. Those from `end` on are 0, and so are points past the last.
  template <int kSlices>
  CPFAST_DEVICE void read(const float* field, int width, int start, int end, Slice* slices) const {
    walk<kSlices>(
        field, width, start, end,
        [&](int s, int i, const float* address, bool inside) {
          const float2 pair = inside ? __ldg(reinterpret_cast<const float2*>(address)) : float2{};
          slices[s](i, 0) = pair.x, slices[s](i, 1) = pair.y;
        },
        [&](int s, int i, int which, const float* address, bool inside) {
          slices[s](i, which) = inside ? __ldg(address) : 0;
        });
  }

  template <int kSlices>
  CPFAST_DEVICE void write(float* field, int width, const Slice* slices) const {
    walk<kSlices>(
        field, width, 0, width,
        [&](int s, int i, float* address, bool inside) {
          if (inside)
            __stwb(reinterpret_cast<float2*>(address), float2{slices[s](i, 0), slices[s](i, 1)});
        },
        [&](int s, int i, int which, float* address, bool inside) {
          if (inside) *address = slices[s](i, which);
        });
  }

 private:
  // Edges cost predicates and no branches, so that all the loads are in flight together.
  template <int kSlices, class Float, class Pair, class Single>
  CPFAST_DEVICE void walk(Float* field, int width, int start, int end, Pair pair,
                          Single single) const {
    const int channel = start + first_channel();
    // One address is stepped, where all of them at once would crowd out the registers.
    Float* address = field + (uint64_t{row} * width + channel) * points + first;
    const int64_t step = unhoisted(int64_t{4} * points);
    const int room = first < points ? end - channel : 0;
    if (paired) {
      unrolled<4 * kSlices>([&](int i) {
        pair(i / 4, i % 4, address, 4 * i < room);
        address += step;
      });
      return;
    }
    const int second_room = first + 8 < points ? room : 0;
    unrolled<4 * kSlices>([&](int i) {
      single(i / 4, i % 4, 0, address, 4 * i < room);
      single(i / 4, i % 4, 1, address + 8, 4 * i < second_room);
      address += step;
    });
  }
};

// Slices in shared memory, where a loop can index them as it cannot index registers. A lane reads
// only what it wrote, so no barrier is needed.
struct Shelf {
  static constexpr int kQuads = 2 * kWarp;  // of a slice
  Quad* own;

  CPFAST_DEVICE void put(int s, const Slice& slice) const {
    unrolled<2>([&](int half) {
      const int i = 2 * half;
      own[s * kQuads + half * kWarp] = {
          {slice(i, 0), slice(i, 1), slice(i + 1, 0), slice(i + 1, 1)}};
    });
  }

  CPFAST_DEVICE Slice get(int s) const {
    const Quad halves[] = {own[s * kQuads], own[s * kQuads + kWarp]};
    Slice slice;
    for_each_value(
        [&](int i, int point) { slice(i, point) = halves[i / 2].at[i % 2 * 2 + point]; });
    return slice;
  }

  // Sets the last slice's channels from `width` on to 0. Padding may hold anything, and a weight of
  // 0 would not stop a NaN.
  CPFAST_DEVICE void clear_padding(int width) const {
    if (width % kSlice == 0) return;
    Slice last = get(width / kSlice);
    for_each_value([&](int i, int point) {
      if (4 * i + first_channel() >= width % kSlice) last(i, point) = 0;
    });
    put(width / kSlice, last);
  }
};

// Weights in shared memory are cut in blocks of kSlice x kColumns, with a quad of each for a lane.
// This is a lane's quad of the block at (`top`, `left`). Outside `depth` x `width` it has zeros.
CPFAST_DEVICE Quad read_block(const float* matrix, int stride, int depth, int width, int top,
                              int left) {
  const int place = lane_index() / 4;
  const int row = top + first_channel(), column = left + place / 2 + place % 2 * 4;
  Quad quad;
  unrolled<4>([&](int i) {
    const bool inside = row + 4 * i < depth && column < width;
    quad.at[i] = inside ? __ldg(matrix + ((row + 4 * i) * stride + column)) : 0;
  });
  return quad;
}

// A product's loop has no branch for its width: it is compiled for each quarter of `room` slices.
// These are the blocks side by side that it then reads.
inline int blocks_for(int width, int room) {
  const int quarter = room / 2;
  return static_cast<int>(ceil_div(width, quarter * kColumns)) * quarter;
}

// Calls visit(count) with a constant: `blocks`, or as many as fill kRoom slices if that is less.
template <int kRoom, int kQuarters = 4, class Visit>
CPFAST_DEVICE void with_blocks(int blocks, Visit visit) {
  constexpr int kQuarter = kRoom / 2;
  if constexpr (kQuarters > 1) {
    if (blocks <= (kQuarters - 1) * kQuarter)
      return with_blocks<kRoom, kQuarters - 1>(blocks, visit);
  }
  visit(std::integral_constant<int, kQuarters * kQuarter>{});
}

// Adds the product of `source` and a row of blocks to `sums`.
//
// A tensor core rounds toward zero, which would shrink a long sum by parts in a million. So it sums
// only this slice's terms, and ordinary additions do the rest.
template <int kBlocks>
CPFAST_DEVICE void add_slice_product(Slice* sums, const Slice& source, const Quad* blocks) {
  const Left halves[] = {fragment(source(0, 0), source(0, 1), source(1, 0), source(1, 1)),
                         fragment(source(2, 0), source(2, 1), source(3, 0), source(3, 1))};
  // A few blocks go together, so that no product waits for the one before it.
  constexpr int kGroup = kBlocks > 4 ? kBlocks / 2 : kBlocks;
  unrolled<kBlocks / kGroup>([&](int group) {
    Quad weights[kGroup];
    float terms[kGroup][4] = {};
    unrolled<kGroup>([&](int b) { weights[b] = blocks[(group * kGroup + b) * kWarp]; });
    unrolled<2>([&](int half) {
      unrolled<kGroup>([&](int b) {
        const float* const pair = weights[b].at + 2 * half;
        add_product(terms[b], halves[half], fragment(pair[0], pair[1]));
      });
    });
    unrolled<4 * kGroup>([&](int i) {
      const int at = 4 * kGroup * group + i;
      sums[at / 8].values[at % 8] += terms[i / 4][i % 4];
    });
  });
}

}  // namespace cpfast::cuda
