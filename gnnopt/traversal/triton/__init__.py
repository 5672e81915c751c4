"""The persistent search kernel in Triton."""
