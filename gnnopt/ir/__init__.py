"""The two intermediate forms: a program of tensor operators, and the fused regions inside it."""
