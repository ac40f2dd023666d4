"""Progress bars."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm


def progress_bar(**options: Any) -> tqdm[NoReturn]:
    """Return a tqdm bar that suits the terminal or notebook, given tqdm's own options."""
    # Imported here so that the kernels run where only torch, NumPy and h5py are installed.
    from tqdm.auto import tqdm

    return tqdm(**options)
