"""What some samples are like, which later ones must repeat."""

from dataclasses import dataclass

from cpfast.labels.labels import Labels

_EXTRAS = {
    "scaled": ("a scale", "scale"),
    "history": ("a history", "history"),
    "features": ("features", "features"),
    "strata": ("strata", "strata"),
    "own_weights": ("weights for each mesh", "weights"),
}


@dataclass(eq=False)
class Schema:
    """It is never changed. Where it stands for what is expected, None allows anything."""

    field: tuple[int, ...]
    """The shape of one sample. For meshes, a first axis of length 1 stands for the points."""
    labels: Labels | None = None
    meshes: bool = False
    quantiles: bool | None = None
    members: int | None = None
    """The size of the ensemble behind each prediction, or 0."""
    scaled: bool | None = None
    history: bool | None = None
    features: bool | None = None
    strata: bool | None = None
    own_weights: bool | None = None
    """Whether each sample comes with weights for its cells."""
    keeps_members: bool = False
    """Whether batches hold the members themselves, in place of their mean and their spread."""
    tensors: bool = False
    """Whether the predictions are tensors, so that radii are shown as such."""
    listed: bool = False
    """Whether the samples came in lists, so that later ones may prove to be meshes."""
    origin: str = "the earlier samples came"
    """How an error speaks of those that set it."""

    @property
    def shown_labels(self) -> Labels | None:
        """Those that results carry. A file's serve for matching only."""
        return self.labels if self.labels is not None and self.labels.are_shown else None

    @property
    def cell_labels(self) -> Labels | None:
        """Those that place the cells. Meshes' labels only name their arrays and files."""
        return None if self.meshes else self.labels

    def field_in_words(self) -> str:
        if self.meshes:
            return f"meshes [{', '.join(['points', *map(str, self.field[1:])])}]"
        return f"field {self.field if self.shown_labels is None else self.shown_labels.sizes}"

    def samples_in_words(self) -> str:
        shown = self.field_in_words()
        return f"{shown} of different sizes" if self.meshes else f"the {shown}"

    def members_used(self, given: int) -> int:
        """Of a larger ensemble the first so many are used, since its scores would be others."""
        return min(given, self.members or given)

    def check_kind(self, quantiles: bool, members: int) -> None:
        if self.quantiles is not None and (quantiles, members) != (self.quantiles, self.members):
            fewer = members and self.members
            rule = "It needs at least as many members" if fewer else "They must be the same"
            raise (ValueError if fewer else TypeError)(
                f"{self.origin} with {_kind(self.quantiles, self.members)}, but pred is "
                f"{_kind(quantiles, members)}. {rule}."
            )

    def check_given(self, **given: bool) -> None:
        """The keywords are among this class's, and say whether a call has such an argument."""
        for key, present in given.items():
            if getattr(self, key) not in (None, present):
                words, keyword = _EXTRAS[key]
                raise ValueError(
                    f"{self.origin} without {words}. Leave {keyword} out, or pass it there as well."
                    if present
                    else f"{self.origin} with {words}, so it needs {keyword}= too, worked out in "
                    "the same way."
                )

    def check_field(self, name: str, other: "Schema") -> None:
        becomes_meshes = self.listed and other.meshes
        if other.field[becomes_meshes:] != self.field[becomes_meshes:]:
            wanted = "a list of them, even if there is only one" if self.meshes else "[n, *field]"
            if (
                (other.listed or other.meshes)
                and not self.meshes
                and other.field[1:] == self.field[1:]
            ):
                wanted += "; for meshes of any size, pass meshes=True there"
            raise ValueError(
                f"{name} has {other.samples_in_words()}, but {self.origin} with "
                f"{self.samples_in_words()}. It must be {wanted}."
            )


def _kind(quantiles: bool, members: int | None) -> str:
    if members:
        return f"Members (an ensemble of {members})"
    return "Quantiles(lower, upper)" if quantiles else "a single array"
