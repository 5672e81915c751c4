"""Breadth-first search and its uses."""
