"""Models on meshes and graphs: reading those, calling a model on one, and running them all."""
