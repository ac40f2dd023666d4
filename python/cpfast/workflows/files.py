"""What a command is asked to read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Files:
    """What to read, by the names of the command line's options. A file may be FILE:VARIABLE."""

    pred: str
    truth: str | None = None
    upper: str | None = None
    scale: str | None = None
    members: str | None = None
    mask: str | None = None
    weights: str | None = None
    strata: str | None = None
    clusters: str | None = None
    variable: tuple[str, ...] = ()
    feature: tuple[str, ...] = ()
    axes: str | None = None
    samples: slice | None = None
    frames: slice | None = None
    truth_axes: str | None = None
    truth_samples: slice | None = None
    truth_frames: slice | None = None
    valid_time: bool = False
    lead_offset: str | None = None
    climatology: tuple[str, str] | None = None

    @property
    def arguments(self) -> dict[str, str]:
        names = ("pred", "upper", "scale", "truth", "mask", "weights")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def read(self) -> list[str]:
        """Everything that may name a file, which no output may replace."""
        return [*self.arguments.values(), *filter(None, [self.strata, self.clusters])]
