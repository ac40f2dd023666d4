// Nonconformity scores.
#pragma once

#include "core/keys.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

// The key of one entry's score. A masked truth arrives as NaN, and unused operands as anything.
// A prediction or scale that is not finite is a failed forecast, and scores +inf.
template <class L, Score score, bool scaled>
CPFAST_INLINE Key<L> score_key(Real<L> truth, Real<L> pred, Real<L> upper, Real<L> scale) {
  if constexpr (score == Score::value) {
    return value_key<L>(truth);
  } else {
    const Real<L> zero{};
    const Real<L> inf = infinity<L>();
    Real<L> error = score == Score::above ? truth - pred : pred - truth;
    if constexpr (score == Score::interval) error = greater(error, truth - upper);
    if constexpr (scaled) {
      error = error == zero ? zero : error / magnitude<L>(scale);
      error = is_finite<L>(scale) ? error : inf;
    }
    Key<L> key;
    if constexpr (score == Score::absolute) {
      // The bits of a magnitude are already in order, with every NaN above infinity.
      key = lesser(bit_cast<Key<L>>(magnitude<L>(error)), bit_cast<Key<L>>(inf));
    } else {
      error = is_finite<L>(pred) ? error : inf;
      if constexpr (score == Score::interval) error = is_finite<L>(upper) ? error : inf;
      key = to_key<L>(error);
    }
    return truth == truth ? key : missing_key<L>();
  }
}

template <Score kind, bool is_scaled>
struct ScoreTag {
  static constexpr Score score = kind;
  static constexpr bool scaled = is_scaled;
};

// Calls visit(ScoreTag<...>{}) for the score that `source` asks for. For host code.
template <class Visit>
inline auto visit_score(const Source& source, Visit visit) {
  const bool scaled = source.scale.data != nullptr;
  switch (source.score) {
    case Score::absolute:
      return scaled ? visit(ScoreTag<Score::absolute, true>{})
                    : visit(ScoreTag<Score::absolute, false>{});
    case Score::above:
      return scaled ? visit(ScoreTag<Score::above, true>{})
                    : visit(ScoreTag<Score::above, false>{});
    case Score::below:
      return scaled ? visit(ScoreTag<Score::below, true>{})
                    : visit(ScoreTag<Score::below, false>{});
    case Score::interval:
      return scaled ? visit(ScoreTag<Score::interval, true>{})
                    : visit(ScoreTag<Score::interval, false>{});
    default:
      return visit(ScoreTag<Score::value, false>{});
  }
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
