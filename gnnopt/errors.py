"""What gnnopt raises and warns."""

import warnings


class CaptureError(RuntimeError):
    """Part of a model cannot be compiled, and running it eagerly is not allowed."""


class FallbackWarning(UserWarning):
    """Part of a model runs without generated kernels."""


class KernelWarning(FallbackWarning):
    """A kernel has failed. A process is told once, so code that hides other fallbacks must let this through."""


def hide_fallbacks() -> None:
    """Inside `warnings.catch_warnings`."""
    warnings.simplefilter("ignore", FallbackWarning)
    warnings.simplefilter("always", KernelWarning)
