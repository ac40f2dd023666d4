// A block takes each part. Meshes lie at any alignment and often have a stride, so a thread reads
// single entries, a batch of them at once.
#include "core/score.h"
#include "cuda/entry.cuh"
#include "cuda/parts.h"

namespace cpfast::cuda {
namespace {

// A thread's cells of a part: those from `col` on, a block apart.
template <class C>
class Batch {
 public:
  static constexpr int size = 32 / sizeof(C);
  using Keys = Entries<Key<OneLane<C>>, size>;

  CPFAST_DEVICE Batch(const Meshes& meshes, const MeshPart& part, int col)
      : meshes_(meshes), part_(part), col_(col), left_(static_cast<int>(part.size) - col) {}

  CPFAST_DEVICE bool has(int i) const { return i * kBlock < left_; }

  // Cells past the end are missing.
  CPFAST_DEVICE Keys keys() const {
    const auto inside = [&](int i) { return has(i); };
    const auto read = [&](MeshOperand operand) { return load<C>(operand, inside, 0); };
    auto truth = read(kTruth);
    const auto pred = read(kPred), scale = read(kScale);
    const auto keep_only = [&](auto counts) {
#pragma unroll
      for (int i = 0; i < size; ++i) truth[i] = counts(i) ? truth[i] : not_a_number<OneLane<C>>();
    };
    if (part_.operands[kMask].data) {
      keep_only([mask = load<uint8_t>(kMask, inside, 0)](int i) { return mask[i]; });
    } else if (!inside(size - 1)) {
      keep_only(inside);
    }
    switch (meshes_.score) {
      case Score::absolute:
        return keys_as<Score::absolute>(truth, pred, pred, scale);
      case Score::above:
        return keys_as<Score::above>(truth, pred, pred, scale);
      case Score::below:
        return keys_as<Score::below>(truth, pred, pred, scale);
      case Score::interval:
        return keys_as<Score::interval>(truth, pred, read(kUpper), scale);
      default:
        return keys_as<Score::value>(truth, pred, pred, scale);
    }
  }

  // Only those for which wanted(i) are read, and they must be inside.
  template <class Wanted>
  CPFAST_DEVICE Entries<double, size> weights(Wanted wanted) const {
    return load(kWeights, wanted, 1.0);
  }

 private:
  using Reals = Entries<C, size>;

  template <class T, class Wanted>
  CPFAST_DEVICE Entries<T, size> load(MeshOperand operand, Wanted wanted, T absent) const {
    const Matrix matrix = operand_of(meshes_, part_, operand);
    const int64_t stride = unhoisted(matrix.col_stride);
    return load_spaced<T, size>(matrix, col_ * stride, kBlock * stride, wanted, absent);
  }

  template <Score score>
  CPFAST_DEVICE Keys keys_as(const Reals& truth, const Reals& pred, const Reals& upper,
                             const Reals& scale) const {
    Keys keys;
    if (part_.operands[kScale].data) {
#pragma unroll
      for (int i = 0; i < size; ++i) {
        keys[i] = score_key<OneLane<C>, score, true>(truth[i], pred[i], upper[i], scale[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < size; ++i) {
        keys[i] = score_key<OneLane<C>, score, false>(truth[i], pred[i], upper[i], 0);
      }
    }
    return keys;
  }

  const Meshes& meshes_;
  const MeshPart& part_;
  const int col_, left_;
};

template <class C, class Visit>
CPFAST_DEVICE void for_each_batch(const Meshes& meshes, const MeshPart& part, Visit visit) {
#pragma unroll 1
  for (int col = threadIdx.x; col < part.size; col += kBlock * Batch<C>::size) {
    visit(Batch<C>(meshes, part, col));
  }
}

struct ReduceMemory {
  double values[kBlock / kWarp], totals[kBlock / kWarp];
};

template <class C>
__global__ void __launch_bounds__(kBlock, 3) reduce_parts_kernel(const ReduceMeshesArgs args) {
  using L = OneLane<C>;
  const bool largest = args.reduction == Reduction::maximum;
  Key<L> most = to_key<L>(-infinity<L>());
  double squares = 0, total = 0;
  for_each_batch<C>(args.meshes, args.meshes.parts[blockIdx.x], [&](const Batch<C>& batch) {
    const auto keys = batch.keys();
    const auto weights = batch.weights([&](int i) { return batch.has(i); });
#pragma unroll
    for (int i = 0; i < batch.size; ++i) {
      if (!(weights[i] > 0 && keys[i] != missing_key<L>())) continue;
      const double score = from_key<L>(keys[i]);
      most = greater(most, keys[i]);
      squares += weights[i] * (score * score);
      total += weights[i];
    }
  });
  ReduceMemory& memory = shared_memory<ReduceMemory>();
  const double value = combine_block<kBlock>(largest ? from_key<L>(most) : squares, memory.values,
                                             ReduceObserved{args.reduction});
  total = combine_block<kBlock>(total, memory.totals, Sum{});
  if (threadIdx.x == 0) args.by_part[blockIdx.x] = {value, total};
}

// A warp for each part. Those of the owners' first parts do the work.
__global__ void __launch_bounds__(kBlock) reduce_owners_kernel(const ReduceMeshesArgs args) {
  const int64_t first = (int64_t{blockIdx.x} * kBlock + threadIdx.x) / kWarp;
  if (first >= args.meshes.count || !args.meshes.parts[first].leads) return;
  const MeshPart& part = args.meshes.parts[first];
  const ReduceObserved reduce{args.reduction};
  const int lane = threadIdx.x % kWarp;
  double value = not_a_number<OneLane<double>>(), total = 0;
#pragma unroll 4
  for (int64_t i = lane; i < part.leads; i += kWarp) {
    value = reduce(value, args.by_part[first + i].value);
    total += args.by_part[first + i].total;
  }
  const Reduced all{combine_lanes(value, kWarp, reduce), combine_lanes(total, kWarp, Sum{})};
  if (lane == 0) write_owner(args, part.owner, all);
}

struct MeshHistogram {
  unsigned low[kMaxMeshBins], high[kMaxMeshBins];
};

template <class C>
__global__ void __launch_bounds__(kBlock, 3) bin_meshes_kernel(const BinMeshesArgs args) {
  using Bits = typename Limits<C>::Unsigned;
  const MeshDigit& digit = args.digit;
  const MeshPart& part = args.meshes.parts[blockIdx.x];
  const int64_t pool = part.owner % digit.pools;
  const Bits low = least_key<C>(digit, pool), bins = digit.bins;
  const double unit = args.units[part.owner];
  MeshHistogram& histogram = shared_memory<MeshHistogram>();
  for (int bin = threadIdx.x; bin < digit.bins; bin += kBlock) {
    histogram.low[bin] = histogram.high[bin] = 0;
  }
  __syncthreads();
  for_each_batch<C>(args.meshes, part, [&](const Batch<C>& batch) {
    const auto keys = batch.keys();
    constexpr int kNone = kMaxMeshBins;
    Entries<int, Batch<C>::size> places;
    int least = kNone;
#pragma unroll
    for (int i = 0; i < batch.size; ++i) {
      const Bits bin = (static_cast<Bits>(keys[i]) - low) >> digit.shift;
      places[i] =
          bin < bins && keys[i] != missing_key<OneLane<C>>() ? static_cast<int>(bin) : kNone;
      least = lesser(least, places[i]);
    }
    // Beyond the first digit few keys are in range, and most weights are never read.
    if (least == kNone) return;
    const auto weights = batch.weights([&](int i) { return places[i] != kNone; });
    uint64_t amount = 0;
#pragma unroll
    for (int i = 0; i < batch.size; ++i) {
      if (places[i] == kNone) continue;
      amount += whole_units(weights[i], unit);
      // Equal scores are added up first, or they would all queue for one word.
      if (i + 1 < batch.size && places[i + 1] == places[i]) continue;
      add_by_words(histogram.low + places[i], histogram.high + places[i], amount);
      amount = 0;
    }
  });
  __syncthreads();
  Count* const totals = reinterpret_cast<Count*>(digit.histograms) + pool * digit.bins;
  for (int bin = threadIdx.x; bin < digit.bins; bin += kBlock) {
    const Count amount = from_words(histogram.low[bin], histogram.high[bin]);
    if (amount) atomicAdd(totals + bin, amount);
  }
}

using WarpTotals = int64_t[kBlock / kWarp];

// A block for each pool, and a thread for a few adjacent bins.
template <class C>
__global__ void __launch_bounds__(kBlock) pick_digits_kernel(const PickDigitsArgs args) {
  constexpr int kOwn = kMaxMeshBins / kBlock;
  const int64_t pool = blockIdx.x, rank = args.ranks[pool], passed = args.digit.passed[pool];
  const int first = threadIdx.x * kOwn, lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  int64_t* const histogram = args.digit.histograms + pool * args.digit.bins;
  int64_t amounts[kOwn], own = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    amounts[i] = first + i < args.digit.bins ? histogram[first + i] : 0;
    own += amounts[i];
  }
  WarpTotals& warps = shared_memory<WarpTotals>();
  int64_t before = running_sum(own, lane) - own;
  if (lane == kWarp - 1) warps[warp] = before + own;
  before += passed;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kBlock / kWarp; ++i) before += i < warp ? warps[i] : 0;
#pragma unroll
  for (int i = 0; i < kOwn; before += amounts[i++]) {
    if (!amounts[i]) continue;
    histogram[first + i] = 0;
    if (before < rank && rank <= before + amounts[i]) {
      take_digit<C>(args, pool, first + i, before);
    }
  }
  if (threadIdx.x == 0) settle_if_unreachable<C>(args, pool);
}

}  // namespace

void run(const ReduceMeshesArgs& args, void* stream) {
  visit_compute(args.meshes.compute, [&](auto zero) {
    launch({"reduce_meshes", args.meshes.count, kBlock, sizeof(ReduceMemory)}, stream,
           reduce_parts_kernel<decltype(zero)>, args);
  });
  launch({"reduce_meshes", ceil_div(args.meshes.count, kBlock / kWarp), kBlock}, stream,
         reduce_owners_kernel, args);
}

void run(const BinMeshesArgs& args, void* stream) {
  visit_compute(args.meshes.compute, [&](auto zero) {
    launch({"bin_meshes", args.meshes.count, kBlock, sizeof(MeshHistogram)}, stream,
           bin_meshes_kernel<decltype(zero)>, args);
  });
}

void run(const PickDigitsArgs& args, void* stream) {
  visit_compute(args.compute, [&](auto zero) {
    launch({"pick_digits", args.digit.pools, kBlock, sizeof(WarpTotals)}, stream,
           pick_digits_kernel<decltype(zero)>, args);
  });
}

}  // namespace cpfast::cuda
