"""The integer kernels of each back end."""

import torch

from gnnopt.quant.cpu.integer import CpuIntegers
from gnnopt.quant.reference import Integers
from gnnopt.runtime.backends import select_or_warn


def integers_for(backend: str, device: torch.device) -> Integers:
    if (chosen := select_or_warn(backend, device, "Integer products run in plain torch, slowly.")) is None:
        return Integers()
    if chosen.toolchain:
        return CpuIntegers(chosen.toolchain)
    from gnnopt.quant.tried import tried_on

    return tried_on(chosen.device)
