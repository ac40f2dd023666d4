"""The options that only the "corrected" fit has."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from cpfast.arguments import as_count
from cpfast.fits.space import Space
from cpfast.scoring import Scorer

Symmetry = Callable[[Any], Any]
"""A map of tensors [..., channel, *space], such as a `Transform`."""

_MOST_SPACE_AXES = 3

_GUARANTEES = ("cell", "joint", "fraction", "average", "l2")


class TrainingOptions(NamedTuple):
    symmetries: tuple[Symmetry, ...] = ()
    whole_groups: bool = False
    """Whether the worst cell of a group sets the radius, so that rare errors matter most."""
    iterations: int | None = None

    @classmethod
    def check(
        cls,
        symmetries: Iterable[Symmetry] | None = None,
        guarantee: str | None = None,
        iterations: int | None = None,
    ) -> "TrainingOptions":
        maps = (*symmetries,) if isinstance(symmetries, Iterable) else ()
        if symmetries is not None and not (maps and all(map(callable, maps))):
            raise TypeError(
                f"symmetries is a {type(symmetries).__name__}. It must be a list of one "
                "or more Transforms, such as navier_stokes_symmetries()."
            )
        if guarantee not in (None, *_GUARANTEES):
            raise ValueError(f"guarantee is {guarantee!r}. It must be one of {_GUARANTEES}.")
        joint = guarantee == "joint"
        count = None if iterations is None else as_count(iterations, "iterations")
        return cls(maps, joint, count)

    def tempers(self, space: Space) -> bool:
        """Whether the scale may grow more slowly than the errors. See `fits.tempering`."""
        return space.meshes and not self.whole_groups


def refuse_unless_corrected(method: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None and method != "corrected":
            raise ValueError(
                f"method {method!r} would ignore {name}. Leave it out, or choose 'corrected'."
            )


def check_can_correct(method: str, space: Space, scorer: Scorer | None) -> None:
    if scorer is not None and scorer.name != "log":
        raise ValueError(
            f"the {method!r} fit does not go with a score of {scorer.name}, which does "
            "not say which way to move the centre. Choose 'learned', or leave score out."
        )
    if method == "corrected" and len(space.grid) > _MOST_SPACE_AXES:
        raise ValueError(
            f"the 'corrected' fit takes up to {_MOST_SPACE_AXES} space axes, and space is "
            f"{space.axes}. Name fewer; the others are then channels."
        )
