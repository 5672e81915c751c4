"""The parts of run.py. Each yields rows of plain data."""
