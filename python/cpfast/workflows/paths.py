"""The paths that a command is given."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from cpfast.storage.files import check_writable


def split_argument(argument: str) -> tuple[Path, str | None]:
    """FILE or FILE:VARIABLE. A file whose own name has the colon comes first."""
    file, colon, variable = argument.rpartition(":")
    if colon and not Path(argument).exists() and Path(file).exists():
        return Path(file), variable
    return Path(argument), None


def check_output(
    out: Path, arguments: Iterable[str], *, overwrite: bool, option: str = "--out"
) -> None:
    """Refuse an output that would replace an input or become part of one, then as usual."""
    # A link is written through, and it is also an entry of the folder that it lies in.
    target, entry = Path(os.path.realpath(out)), Path(os.path.realpath(out.parent))
    itself = _identities([out])
    around = _identities([*target.parents, entry, *entry.parents])
    for argument in arguments:
        path, _ = split_argument(argument)
        own = _identities([path])
        parts = _identities(_linked_parts(path, every_file=bool(itself)))
        if own & itself or (own | parts) & (itself | around):
            relation = "is also" if own & itself else "is, or would be, part of"
            raise ValueError(
                f"{out} {relation} the input {path}, which must stay as it is. Choose another "
                f"place for {option}."
            )
    check_writable(out, overwrite=overwrite)


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """What all the spellings and links of one file share."""
    found = (path.stat() for path in paths if os.path.exists(path))
    return {(status.st_dev, status.st_ino) for status in found}


def _linked_parts(folder: Path, *, every_file: bool) -> Iterator[Path]:
    """A folder's entries, which may lead elsewhere; and all that lies below, if asked."""
    if not folder.is_dir():
        return
    for entry in folder.iterdir():
        yield entry
        if every_file:
            yield from (Path(root, name) for root, _, names in os.walk(entry) for name in names)
