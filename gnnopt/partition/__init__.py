"""Running a model on part of a graph."""
