// A warp's tile of 16 points, in slices of 16 channels that lie in its registers as the sums of
// mma.cuh do. Each point is a row of those products, so none can spoil another.
//
// A lane has two points, and every fourth channel from lane % 4 on. The weights' columns are
// ordered to match, so a lane's sums are its share of the next product's left side, with no
// exchange.
#pragma once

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

  // Reads from channel `start` on. What lies outside the field is 0.
  template <int kSlices>
  CPFAST_DEVICE void read(const float* field, int width, int start, Slice* slices) const {
    walk<kSlices>(
        field, width, start,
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
        field, width, 0,
        [&](int s, int i, float* address, bool inside) {
          if (inside) *reinterpret_cast<float2*>(address) = {slices[s](i, 0), slices[s](i, 1)};
        },
        [&](int s, int i, int which, float* address, bool inside) {
          if (inside) *address = slices[s](i, which);
        });
  }

 private:
  // Edges cost predicates and no branches, so that all the loads are in flight together.
  template <int kSlices, class Float, class Pair, class Single>
  CPFAST_DEVICE void walk(Float* field, int width, int start, Pair pair, Single single) const {
    const int channel = start + first_channel();
    Float* const corner = field + (uint64_t{row} * width + channel) * points + first;
    const auto address = [&](int i) { return corner + uint64_t{points} * (4 * i); };
    const int room = first < points ? width - channel : 0;
    if (paired) {
      unrolled<4 * kSlices>([&](int i) { pair(i / 4, i % 4, address(i), 4 * i < room); });
      return;
    }
    const int second_room = first + 8 < points ? room : 0;
    unrolled<4 * kSlices>([&](int i) {
      single(i / 4, i % 4, 0, address(i), 4 * i < room);
      single(i / 4, i % 4, 1, address(i) + 8, 4 * i < second_room);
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
};

// Weights in shared memory are cut in blocks of kSlice x kColumns, with a quad of each for a lane.
// These are the blocks side by side, for a width.
CPFAST_INLINE int blocks_across(int width) { return width <= kColumns ? 1 : 2 * slices_in(width); }

// A lane's quad of one block of the `depth` x `width` corner of a matrix. The rest is 0.
CPFAST_DEVICE Quad read_block(const float* matrix, int stride, int depth, int width, int block) {
  const int across = blocks_across(width), place = lane_index() / 4;
  const int row = block / across * kSlice + first_channel();
  const int column = block % across * kColumns + place / 2 + place % 2 * 4;
  Quad quad;
  unrolled<4>([&](int i) {
    const bool inside = row + 4 * i < depth && column < width;
    quad.at[i] = inside ? __ldg(matrix + (row + 4 * i) * stride + column) : 0;
  });
  return quad;
}

// A tensor core rounds its sums toward zero, which would shrink a long one by parts in a million.
// So it sums only one slice's terms, and ordinary additions do the rest.
template <int kBlocks>
CPFAST_DEVICE void add_blocks(Slice* sums, const Left* left, const Quad* blocks) {
  Quad weights[kBlocks];
  float terms[kBlocks][4] = {};
  unrolled<kBlocks>([&](int b) { weights[b] = blocks[b * kWarp]; });
  unrolled<2>([&](int half) {
    unrolled<kBlocks>([&](int b) {
      const float* const pair = weights[b].at + 2 * half;
      add_product(terms[b], left[half], fragment(pair[0], pair[1]));
    });
  });
  unrolled<4 * kBlocks>([&](int i) { sums[i / 8].values[i % 8] += terms[i / 4][i % 4]; });
}

// Adds the product of `source` and a row of blocks to the first `width` channels of `sums`.
template <int kSlices>
CPFAST_DEVICE void add_slice_product(Slice* sums, int width, const Slice& source,
                                     const Quad* blocks) {
  const Left left[] = {fragment(source(0, 0), source(0, 1), source(1, 0), source(1, 1)),
                       fragment(source(2, 0), source(2, 1), source(3, 0), source(3, 1))};
  if (width <= kColumns) return add_blocks<1>(sums, left, blocks);
  // Four blocks at a time are enough independent sums to keep a tensor core busy.
#pragma unroll
  for (int s = 0; s < kSlices; s += 2) {
    const Quad* const next = blocks + 2 * s * kWarp;
    if (width > (s + 1) * kSlice) {
      add_blocks<4>(sums + s, left, next);
    } else if (s == 0 || width > s * kSlice) {
      add_blocks<2>(sums + s, left, next);
    }
  }
}

}  // namespace cpfast::cuda
