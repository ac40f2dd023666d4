#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

void scores(const ScoresArgs& args, int threads) {
  const Source& source = args.source;
  const Region all{0, source.rows, 0, source.cols};
  visit_compute(source.compute, [&](auto zero) {
    using C = decltype(zero);
    const ReadKeys<C> read = key_reader<C>(source);
    parallel_for(all.segments(), threads_for(all.rows * all.cols, threads),
                 [&](int64_t begin, int64_t end, int) {
                   Scratch<KeyOf<C>> keys;
                   all.for_segments(begin, end, [&](const Segment& segment, const Segment& next) {
                     read(source, segment, next, keys.values);
                     C* to = static_cast<C*>(args.scores) + segment.row * all.cols + segment.col;
                     for (int64_t i = 0; i < segment.size; i += Simd<C>::width) {
                       store_first(to + i, from_key<Simd<C>>(load(keys.values + i)),
                                   segment.size - i);
                     }
                   });
                 });
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
