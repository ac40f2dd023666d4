"""Scores other than the error that the kernels work out by themselves."""

from cpfast.scoring.names import ScoreOption, as_scorer, stored_scorer
from cpfast.scoring.scorer import Scorer, WrongScoreError
from cpfast.scoring.user import Score

__all__ = ["Score", "ScoreOption", "Scorer", "WrongScoreError", "as_scorer", "stored_scorer"]
