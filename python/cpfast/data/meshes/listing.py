"""Which mesh files a folder, a pattern or a file's own name stands for."""

import glob
from itertools import takewhile
from pathlib import Path

from cpfast.data.choice import natural_order
from cpfast.data.errors import DataError, shortened
from cpfast.data.meshes.vtk_files import SUFFIXES


def mesh_files(path: Path) -> list[Path]:
    """In order of name. Hidden files, and those of other formats, are left out."""
    if path.is_file():
        return [path] if path.suffix.lower() in SUFFIXES else []
    pattern = str(Path(glob.escape(str(_root_of(path))), path.relative_to(_root_of(path))))
    found = path.iterdir() if path.is_dir() else map(Path, glob.iglob(pattern, recursive=True))
    files = [x for x in found if x.suffix.lower() in SUFFIXES and not x.name.startswith(".")]
    files = [file for file in files if not file.is_dir()]
    return sorted(files, key=lambda file: (natural_order(str(file)), file))


def named_files(path: Path) -> dict[str, Path]:
    """By their paths from the folder that they share, with no suffix."""
    root, named = path.parent if path.is_file() else _root_of(path), dict[str, Path]()
    for file in mesh_files(path):
        name = file.relative_to(root).with_suffix("").as_posix()
        if (twin := named.setdefault(name, file)) != file:
            raise DataError(
                f"{twin} and {file} have one name, so they may be one mesh. Choose a format with a "
                f"pattern in quotes, as in '{file.parent / '*'}{file.suffix}'."
            )
    if not named:
        held = shortened(sorted(repr(x.name) for x in path.iterdir())) if path.is_dir() else ""
        raise DataError(
            f"{path} names no {', '.join(SUFFIXES)} file on this machine."
            + (f" It holds {held}." if held else "")
        )
    return named


def _root_of(path: Path) -> Path:
    """A folder itself, or the part of a pattern that is one."""
    return [*takewhile(Path.is_dir, [*reversed(path.parents), path])][-1]
