"""DGL's graph methods, functions and reducers."""
