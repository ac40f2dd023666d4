"""How cpfast stores things: atomic, versioned and checksummed HDF5 files."""
