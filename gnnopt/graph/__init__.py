"""Graph structure and its cached formats."""
