"""The paths that a command is given."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from cpfast.data.urls import as_path, is_url
from cpfast.storage.files import PathLike, check_writable
from cpfast.workflows.outputs import check_destination, names_zarr


def split_argument(argument: str) -> tuple[Path, str | None]:
    """FILE or FILE:VARIABLE. A file whose own name has the colon comes first."""
    file, colon, variable = argument.rpartition(":")
    splits = colon and is_url(file) == is_url(argument) and not variable.startswith("//")
    # The colon of a URL's port comes before its first slash.
    splits = splits and (not is_url(file) or "/" in file.partition("://")[2])
    if splits and not as_path(argument).exists() and as_path(file).exists():
        return as_path(file), variable
    return as_path(argument), None


def check_output(
    out: Path, arguments: Iterable[str], *, overwrite: bool, option: str = "--out"
) -> None:
    """Refuse an output that would replace an input or become part of one, then as usual."""
    _check_apart(out, arguments, option)
    check_writable(out, overwrite=overwrite)


def check_dataset_output(out: PathLike, arguments: Iterable[str], *, overwrite: bool) -> None:
    """As `check_output`, for what may be a zarr store or a URL."""
    _check_apart(as_path(out), arguments, "--out")
    check_destination(out, overwrite=overwrite)


def check_folder_output(out: Path, targets: Iterable[Path], arguments: Sequence[str]) -> None:
    """Refuse results, the `targets` in `out`, that would replace an input or lie among them."""
    paths = [split_argument(argument)[0] for argument in arguments]
    _check_apart(out, [str(path) for path in paths if path.is_dir()], "--out")
    inputs = _identities(paths)
    for target in targets:
        if _identities([target]) & inputs:
            raise ValueError(
                f"{target} is also an input, which must stay as it is. Choose another place for "
                "--out."
            )


def _check_apart(out: Path, arguments: Iterable[str], option: str) -> None:
    for argument in arguments:
        path, _ = split_argument(argument)
        compare = _relation_of_urls if is_url(out) or is_url(path) else _relation
        if relation := compare(out, path):
            raise ValueError(
                f"{out} {relation} the input {path}, which must stay as it is. Choose another "
                f"place for {option}."
            )


def _relation_of_urls(out: Path, path: Path) -> str | None:
    ours, theirs = (f"{str(place).rpartition('://')[2].strip('/')}/" for place in (out, path))
    if is_url(out) and is_url(path) and (ours.startswith(theirs) or theirs.startswith(ours)):
        return "is also" if ours == theirs else "would share files with"
    return None


def _relation(out: Path, path: Path) -> str | None:
    # A link is written through, and it is also an entry of the folder that it lies in.
    target, entry = Path(os.path.realpath(out)), Path(os.path.realpath(out.parent))
    itself = _identities([out])
    around = _identities([*target.parents, entry, *entry.parents])
    own = _identities([path])
    if own & itself:
        return "is also"
    if (own | _identities(_linked_parts(path, every_file=bool(itself)))) & (itself | around):
        return "is, or would be, part of"
    # A store is replaced with all that lies in it.
    holds = names_zarr(out) and itself & _identities(Path(os.path.realpath(path)).parents)
    return "holds" if holds else None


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
