// Samples of different sizes. Each stays where it lies in memory, and a table points into them.
#pragma once

#include "core/elements.h"
#include "core/rank.h"

namespace cpfast {

enum MeshOperand : int { kTruth, kPred, kUpper, kScale, kMask, kWeights, kMeshOperands };

// Fewer than 2^30 consecutive cells of one group of one sample, which is their owner. An owner's
// parts are adjacent. A thread or a block takes one at a time.
struct MeshPart {
  struct Run {
    const void* data;  // null if the operand is absent
    int64_t stride;
  };
  int64_t size;
  int64_t owner;
  int64_t leads;  // in an owner's first part, how many parts it has; 0 in the others
  Run operands[kMeshOperands];
};

// Scores as in Source, with a real weight each. An entry is observed only if that is positive.
struct Meshes {
  int64_t count;
  const MeshPart* parts;  // [count]
  DType compute;
  Score score;
  DType dtypes[kMeshOperands];
};

struct Reduced {
  double value, total;
};

// Reduces the observed scores of each owner, as ReduceGroupsArgs does, in an order that depends on
// its own parts alone. Only a weight above 0 counts.
struct ReduceMeshesArgs {
  Meshes meshes;
  Reduction reduction;
  Reduced* by_part;  // [count], room to work in
  double* values;    // [owners]
  double* totals;    // [owners], the observed weight
};

constexpr int kMaxMeshBins = 2048;

// How far a weighted radix selection has come, and the digit that it is at. A key counts from the
// least one of the compute type. An owner belongs to pool owner % pools. All arrays start as zeros.
struct MeshDigit {
  int64_t pools;
  int shift;
  int bins;             // at most kMaxMeshBins
  uint64_t* prefixes;   // [pools], the digits found, in their places
  int64_t* passed;      // [pools], the weight of the keys below the prefix
  int64_t* histograms;  // [pools, bins]
};

// An observed score adds ceil(weight * unit) to bin (key - prefix) >> shift of its pool, if there
// is such a bin. That amount must be below 2^52.
struct BinMeshesArgs {
  Meshes meshes;
  const double* units;  // [owners]
  MeshDigit digit;
};

// Takes the digit at which each pool's weight reaches its rank, and empties the histograms.
struct PickDigitsArgs {
  DType compute;
  MeshDigit digit;
  const int64_t* ranks;   // [pools], at least 1 where the total is
  const int64_t* totals;  // [pools], the observed weight
  void* values;           // [pools] of the compute type; after the last digit, as in SelectArgs
};

inline namespace CPFAST_TARGET {

CPFAST_INLINE Matrix operand_of(const Meshes& meshes, const MeshPart& part, MeshOperand operand) {
  return {part.operands[operand].data, meshes.dtypes[operand], 0, part.operands[operand].stride};
}

// A part as a single row.
CPFAST_INLINE Source source_of(const Meshes& meshes, const MeshPart& part) {
  return {1,
          part.size,
          meshes.compute,
          meshes.score,
          operand_of(meshes, part, kTruth),
          operand_of(meshes, part, kPred),
          operand_of(meshes, part, kUpper),
          operand_of(meshes, part, kScale),
          operand_of(meshes, part, kMask)};
}

CPFAST_INLINE void write_owner(const ReduceMeshesArgs& args, int64_t owner, const Reduced& all) {
  args.values[owner] = all.total > 0 ? all.value : not_a_number<OneLane<double>>();
  args.totals[owner] = all.total;
}

// The bits of the least key that has a pool's prefix.
template <class C>
CPFAST_INLINE auto least_key(const MeshDigit& digit, int64_t pool) {
  using Bits = typename Limits<C>::Unsigned;
  return static_cast<Bits>(digit.prefixes[pool]) + static_cast<Bits>(missing_key<OneLane<C>>());
}

// `passed` is the weight of all the keys below that bin.
template <class C>
CPFAST_INLINE void take_digit(const PickDigitsArgs& args, int64_t pool, int bin, int64_t passed) {
  args.digit.prefixes[pool] += static_cast<uint64_t>(bin) << args.digit.shift;
  args.digit.passed[pool] = passed;
  const auto key = static_cast<Key<OneLane<C>>>(least_key<C>(args.digit, pool));
  static_cast<C*>(args.values)[pool] = from_key<OneLane<C>>(key);
}

// Gives its value to a pool in which no score has the rank, and so no digit is taken.
template <class C>
CPFAST_INLINE void settle_if_unreachable(const PickDigitsArgs& args, int64_t pool) {
  const int64_t total = args.totals[pool];
  if (total > 0 && args.ranks[pool] <= total) return;
  static_cast<C*>(args.values)[pool] = unreachable_value<C>(total);
}

// Integers add up to the same in any order.
CPFAST_INLINE int64_t whole_units(double weight, double unit) {
  const double exact = weight > 0 ? weight * unit : 0;
#ifdef __CUDA_ARCH__
  return static_cast<int64_t>(ceil(exact));  // One instruction here, but a call on some CPUs.
#else
  const auto whole = static_cast<int64_t>(exact);
  return whole + (static_cast<double>(whole) < exact);
#endif
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
