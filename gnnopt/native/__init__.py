"""Runs a program, and its backward pass, in one call of C. `segments.py` is the way in."""
