"""The gathers and scatters of PyG and plain torch."""
