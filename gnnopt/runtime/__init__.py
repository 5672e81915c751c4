"""The compiled module and what it needs at run time."""
