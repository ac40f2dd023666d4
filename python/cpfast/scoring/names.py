"""From what a user or a file calls a score to its scorer."""

from cpfast.scoring.log import Log
from cpfast.scoring.scorer import Scorer, WrongScoreError
from cpfast.scoring.user import Score, UserScorer

ScoreOption = Score | str | None

BUILT_IN: dict[str, Scorer] = {scorer.name: scorer for scorer in [Log()]}


def as_scorer(score: object) -> Scorer | None:
    """None stands for the error, which the kernels work out as they read."""
    if score is None:
        return None
    if isinstance(score, Score):
        return UserScorer(score)
    if not isinstance(score, str):
        kind = "class" if isinstance(score, type) else type(score).__name__
        raise TypeError(
            f"score is a {kind}. It must be an instance of a subclass of cpfast.Score, "
            f"or one of {[*BUILT_IN]}."
        )
    if score not in BUILT_IN:
        raise ValueError(f"score is {score!r}. It must be one of {[*BUILT_IN]}, or a cpfast.Score.")
    return BUILT_IN[score]


def stored_scorer(stored: object, given: object) -> Scorer | None:
    """The scorer for a file that names `stored`. A user's own must be `given` back."""
    scorer = as_scorer(given)
    if not (isinstance(stored, str) and stored.startswith("class ")):
        built_in = as_scorer(stored)
        scorer = scorer or built_in
    if scorer is None and stored is not None:
        raise WrongScoreError(
            f"it was calibrated with a score of {stored!r}, and a file holds no code. Load "
            "it in Python, and pass that score as score=."
        )
    if scorer is not None and scorer.name != stored:
        raise WrongScoreError(
            f"it was calibrated with {'no score' if stored is None else repr(stored)}, but "
            f"score is {scorer.name!r}. Pass the score that it was calibrated with, if any."
        )
    return scorer
