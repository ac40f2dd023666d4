"""Meshes in VTK files, read through PyVista."""
