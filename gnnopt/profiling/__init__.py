"""Measures a model eagerly and compiled, and presents what it finds."""
