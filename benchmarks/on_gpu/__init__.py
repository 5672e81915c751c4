"""The cases of gpu.py. Each yields its figures as it finds them, and raises if a result is wrong."""
