"""Scripts to run. This file gives them names apart from the benchmarks of the same subjects."""
