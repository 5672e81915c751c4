"""What gnnopt raises and warns."""


class CaptureError(RuntimeError):
    """Part of a model cannot be compiled, and running it eagerly is not allowed."""


class FallbackWarning(UserWarning):
    """Part of a model runs without generated kernels."""
