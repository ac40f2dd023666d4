"""Changes stored files in ways that their digests would not let through."""

from contextlib import contextmanager
from pathlib import Path

import h5py

from cpfast.storage.digests import append_digests


@contextmanager
def edited(path):
    """Open a file to change it, and give it new digests, as a faulty writer would have."""
    with h5py.File(path, "r+") as file:
        yield file
    append_digests(Path(path), [])
