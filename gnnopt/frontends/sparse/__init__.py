"""torch's sparse matrices."""
