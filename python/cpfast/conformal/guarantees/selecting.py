"""Selection by a rank that the kernels' rule, a share of the count, cannot express."""

from collections.abc import Sequence
from fractions import Fraction

from torch import Tensor

from cpfast import kernels
from cpfast.conformal.confidence import ConfidentRank
from cpfast.kernels import Rank, Source

_VALUES_AT_ONCE = 2**20


def select(source: Source, ranks: Sequence[Rank | ConfidentRank]) -> tuple[Tensor, Tensor]:
    """As `kernels.select`. A confident rank takes a second pass if some scores are missing."""
    rows = len(source.truth)
    values, counts = kernels.select(source, [_rule_at(rank, rows) for rank in ranks])
    if all(isinstance(rank, Rank) for rank in ranks):
        return values, counts
    if bool(((counts == rows) | (counts == 0)).all()):
        return values, counts
    distinct, places = counts.unique(return_inverse=True)
    rules: list[Rank] = []
    chosen = counts.new_tensor([_add_rules(rules, rank, distinct.tolist()) for rank in ranks])
    width = max(_VALUES_AT_ONCE // len(rules), 1)
    for first in range(0, len(counts), width):
        columns = slice(first, first + width)
        found = kernels.select(source.columns(columns), rules)[0]
        values[:, columns] = found.gather(0, chosen[:, places[columns]])
    return values, counts


def _rule_at(rank: Rank | ConfidentRank, count: int) -> Rank:
    """One that agrees at this count, and mostly until one more score may lie above the radius."""
    if isinstance(rank, Rank):
        return rank
    if (wanted := rank.among(count)) > count:
        return Rank.of_share(Fraction(1), extra=1)
    return Rank.of_share(Fraction(wanted, count))


def _add_rules(rules: list[Rank], rank: Rank | ConfidentRank, counts: Sequence[int]) -> list[int]:
    """Adds a few rules, and returns for each of the ascending counts one that gives its rank."""
    chosen = []
    for count in counts:
        if not rules or rules[-1].among(count) != rank.among(count):
            rules.append(_rule_at(rank, count))
        chosen.append(len(rules) - 1)
    return chosen
