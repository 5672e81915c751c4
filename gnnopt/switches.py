"""The names that `compile` takes. They stand apart, so that checking them imports none of the compiler."""

BACKENDS = ("auto", "cpu", "triton", "reference")
PASSES = ("reorder", "fuse", "recompute")


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")
