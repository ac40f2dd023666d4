// Each thread takes whole parts, and about as many cells as the others.
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

template <class Work>
void for_each_part(const Meshes& meshes, int threads, const Work& work) {
  int64_t cells = 0;
  for (int64_t i = 0; i < meshes.count; ++i) cells += meshes.parts[i].size;
  parallel_for(cells, threads_for(cells, threads), [&](int64_t begin, int64_t end, int) {
    for (int64_t i = 0, start = 0; start < end; start += meshes.parts[i++].size) {
      if (start >= begin) work(i);
    }
  });
}

// Calls visit(segment, keys) along a part.
template <class C, class Visit>
CPFAST_INLINE void read_part(const Meshes& meshes, int64_t index, const Visit& visit) {
  const Source source = source_of(meshes, meshes.parts[index]);
  const ReadKeys<C> read = key_reader<C>(source);
  const Region region{0, 1, 0, source.cols};
  Scratch<KeyOf<C>> keys;
  region.for_segments(0, region.segments(), [&](const Segment& segment, const Segment& next) {
    read(source, segment, next, keys.values);
    visit(segment, keys.values);
  });
}

// The usual part: plain errors of contiguous operands, all finite. False for any other.
template <class C>
bool find_largest_error(const ReduceMeshesArgs& args, int64_t index) {
  using L = Simd<C>;
  const Source source = source_of(args.meshes, args.meshes.parts[index]);
  const auto in_place = [](const Matrix& matrix) {
    return matrix.dtype == Limits<C>::dtype && matrix.col_stride == 1;
  };
  constexpr int64_t kLine = 64 / sizeof(C);
  if (source.score != Score::absolute || source.scale.data || source.mask.data ||
      !in_place(source.truth) || !in_place(source.pred) || source.cols < 2 * kLine) {
    return false;
  }
  const C* truth = static_cast<const C*>(source.truth.data);
  const C* pred = static_cast<const C*>(source.pred.data);
  Key<L> most{};  // As integers, the bits of a NaN are above those of infinity.
  const auto add_line = [&](int64_t start) {
    prefetch_along(truth + start), prefetch_along(pred + start);
    for (int64_t i = start; i < start + kLine; i += L::width) {
      most = greater(most, bit_cast<Key<L>>(load(pred + i) - load(truth + i)) & Limits<C>::key_max);
    }
  };
  // Four streams come from memory faster than two. The last lines overlap, which is harmless.
  const int64_t half = (source.cols + 1) / 2, second = source.cols - half;
  for (int64_t i = 0; i + kLine < half; i += kLine) add_line(i), add_line(second + i);
  add_line(half - kLine), add_line(source.cols - kLine);
  KeyOf<C> bits = 0;
  for (int lane = 0; lane < L::width; ++lane) bits = greater(bits, most[lane]);
  args.by_part[index] = {bit_cast<C>(bits), static_cast<double>(source.cols)};
  return bit_cast<C>(bits) < infinity<OneLane<C>>();
}

template <class C>
void find_largest(const ReduceMeshesArgs& args, int64_t index) {
  if (find_largest_error<C>(args, index)) return;
  using L = Simd<C>;
  Key<L> largest = to_key<L>(-infinity<L>()), observed{};
  read_part<C>(args.meshes, index, [&](const Segment& segment, const KeyOf<C>* keys) {
    Key<L> most = largest, count = observed;
    for (int64_t i = 0; i < segment.size; i += L::width) {
      most = greater(most, load(keys + i));
      count -= load(keys + i) > missing_key<L>();
    }
    largest = most, observed = count;
  });
  KeyOf<C> key = largest[0];
  for (int lane = 1; lane < L::width; ++lane) key = greater(key, largest[lane]);
  args.by_part[index] = {from_key<OneLane<C>>(key), static_cast<double>(sum_of_lanes(observed))};
}

template <class C, bool of_squares>
void reduce_by_weight(const ReduceMeshesArgs& args, int64_t index) {
  using L = Simd<C>;
  using Doubles = Vector<double>;
  constexpr int kWidth = Simd<double>::width;
  const Matrix given = operand_of(args.meshes, args.meshes.parts[index], kWeights);
  const Doubles zero{};
  Doubles largest = -infinity<Simd<double>>(), squares{}, total{};
  Scratch<double> scratch;
  read_part<C>(args.meshes, index, [&](const Segment& segment, const KeyOf<C>* keys) {
    const double* weights = read_values(given, segment, scratch);
    const int64_t size = segment.size;
    for (int64_t i = 0; i < size; i += L::width) {
#pragma GCC unroll 2
      for (int half = 0; half < L::width / kWidth; ++half) {
        if (i + half * kWidth >= size) break;
        const Doubles score = doubles_of(from_key<L>(load(keys + i)), half);
        const Doubles stated = weights ? load(weights + i + half * kWidth) : zero + 1;
        const Doubles weight = score == score ? greater(stated, zero) : zero;
        total += weight;
        if constexpr (of_squares) {
          squares += weight > zero ? weight * (score * score) : zero;
        } else {
          largest = greater(weight > zero ? score : -infinity<Simd<double>>(), largest);
        }
      }
    }
  });
  double most = largest[0];
  for (int lane = 1; lane < kWidth; ++lane) most = greater(most, largest[lane]);
  args.by_part[index] = {of_squares ? sum_of_lanes(squares) : most, sum_of_lanes(total)};
}

void reduce_owners(const ReduceMeshesArgs& args) {
  const MeshPart* const parts = args.meshes.parts;
  for (int64_t first = 0; first < args.meshes.count; first += parts[first].leads) {
    Reduced all = args.by_part[first];
    for (int64_t i = first + 1; i < first + parts[first].leads; ++i) {
      const auto [value, total] = args.by_part[i];
      all = {args.reduction == Reduction::maximum ? greater(all.value, value) : all.value + value,
             all.total + total};
    }
    write_owner(args, parts[first].owner, all);
  }
}

// whole_units for a segment. Adding 2^52 rounds a double to an integer, which its low bits hold.
void to_whole_units(const double* weights, int64_t size, double unit, int64_t* whole) {
  using L = Simd<double>;
  const Real<L> zero{}, offset = zero + 0x1p52;
  for (int64_t i = 0; i < size; i += L::width) {
    const Real<L> weight = load(weights + i), exact = weight > zero ? weight * unit : zero;
    const Real<L> nearest = exact + offset;
    store(whole + i,
          bit_cast<Key<L>>(nearest) - bit_cast<Key<L>>(offset) - (nearest - offset < exact));
  }
}

// Beyond the first digit few keys are in range, and most weights are never read.
template <class C>
void bin_part(const BinMeshesArgs& args, int64_t index) {
  using L = Simd<C>;
  using K = KeyOf<C>;
  using Bits = typename Limits<C>::Unsigned;
  const Matrix given = operand_of(args.meshes, args.meshes.parts[index], kWeights);
  const int64_t owner = args.meshes.parts[index].owner, pool = owner % args.digit.pools;
  const Bits low = least_key<C>(args.digit, pool), bins = args.digit.bins;
  const double unit = args.units[owner];
  const int shift = args.digit.shift;
  int64_t histogram[kMaxMeshBins];
  fill<int64_t>(histogram, bins, 0);
  Key<L> lanes;
  for (int lane = 0; lane < L::width; ++lane) lanes[lane] = lane;
  Scratch<K> found;
  Scratch<double> scratch;
  Scratch<int64_t> whole;
  bool rare = false;  // Then a branch past the vectors with none in range is well predicted.
  read_part<C>(args.meshes, index, [&](const Segment& segment, const K* keys) {
    const int64_t size = segment.size;
    int64_t count = 0;
    const auto gather = [&](bool skip) {
      for (int64_t i = 0; i < size; i += L::width) {
        const Key<L> key = load(keys + i);
        const Vector<Bits> bin = (bit_cast<Vector<Bits>>(key) - low) >> shift;
        if (skip && !any(bin < bins)) continue;
        const Key<L> entry = bit_cast<Key<L>>(bin * kSegment) + lanes + static_cast<K>(i);
        const Key<L> none = Key<L>{} - 1, binned = bin < bins ? entry : none;
        count += store_between<K>(found.values + count, key > missing_key<L>() ? binned : none, -1,
                                  Limits<C>::key_max);
      }
    };
    rare ? gather(true) : gather(false);
    rare = count < size / 128;
    const auto add = [&, count](const auto& units_at) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) {
        const Bits entry = found.values[i];
        histogram[entry / kSegment] += units_at(entry % kSegment);
      }
    };
    if (!given.data) {
      add([plain = whole_units(1, unit)](Bits) { return plain; });
    } else if (count > size / 4 || given.dtype != DType::float32) {
      if (count == 0) return;
      to_whole_units(read_values(given, segment, scratch), size, unit, whole.values);
      add([&](Bits i) { return whole.values[i]; });
    } else {
      const auto* weights = reinterpret_cast<const float*>(address_of(given, 0, segment.col));
      for (int64_t i = 0; !rare && i < size; i += 16) __builtin_prefetch(weights + size + i);
      add([&](Bits i) { return whole_units(weights[i * given.col_stride], unit); });
    }
  });
  // Other threads may have parts of this pool.
  int64_t* const totals = args.digit.histograms + pool * bins;
  for (Bits bin = 0; bin < bins; ++bin) {
    if (histogram[bin]) __atomic_fetch_add(totals + bin, histogram[bin], __ATOMIC_RELAXED);
  }
}

template <class C>
void pick_digit(const PickDigitsArgs& args, int64_t pool) {
  const int64_t bins = args.digit.bins, rank = args.ranks[pool];
  int64_t* const histogram = args.digit.histograms + pool * bins;
  int64_t passed = args.digit.passed[pool];
  int bin = 0;
  while (bin < bins && passed + histogram[bin] < rank) passed += histogram[bin++];
  if (bin < bins) take_digit<C>(args, pool, bin, passed);
  settle_if_unreachable<C>(args, pool);
  fill<int64_t>(histogram, bins, 0);
}

}  // namespace

void reduce_meshes(const ReduceMeshesArgs& args, int threads) {
  const bool weighted = args.meshes.parts[0].operands[kWeights].data != nullptr;
  visit_compute(args.meshes.compute, [&](auto zero) {
    using C = decltype(zero);
    for_each_part(args.meshes, threads, [&](int64_t index) {
      if (args.reduction != Reduction::maximum) return reduce_by_weight<C, true>(args, index);
      weighted ? reduce_by_weight<C, false>(args, index) : find_largest<C>(args, index);
    });
  });
  reduce_owners(args);
}

void bin_meshes(const BinMeshesArgs& args, int threads) {
  visit_compute(args.meshes.compute, [&](auto zero) {
    for_each_part(args.meshes, threads,
                  [&](int64_t index) { bin_part<decltype(zero)>(args, index); });
  });
}

void pick_digits(const PickDigitsArgs& args, int threads) {
  const int64_t pools = args.digit.pools;
  visit_compute(args.compute, [&](auto zero) {
    parallel_for(pools, threads_for(pools * args.digit.bins, threads),
                 [&](int64_t begin, int64_t end, int) {
                   for (int64_t pool = begin; pool < end; ++pool)
                     pick_digit<decltype(zero)>(args, pool);
                 });
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
