"""Process groups."""

from datetime import timedelta
from typing import Any

import torch


def timeout_of(group: Any) -> timedelta:
    """How long its collectives wait for another rank."""
    device = torch.device("cpu") if torch.device("cpu") in group._device_types else group._device_types[0]
    return group._get_backend(device).options._timeout
