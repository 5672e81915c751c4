"""What gnnopt raises and warns."""

import warnings


class CaptureError(RuntimeError):
    """Part of a model cannot be compiled, and running it eagerly is not allowed."""


class FallbackWarning(UserWarning):
    """Part of a model runs without generated kernels."""


KERNELS = "gnnopt.kernels"
"""The module from which a failed kernel's warning comes. A process is told once, so it must never be hidden."""


def hide_fallbacks() -> None:
    """Inside `warnings.catch_warnings`."""
    warnings.simplefilter("ignore", FallbackWarning)
    warnings.filterwarnings("always", category=FallbackWarning, module=KERNELS)
