"""Reads a saved state, and decides whether it is one module's before any of it is copied."""

import os
import stat
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor

from gnnopt.quant.codes import unpack

FORMAT = 1
_UNLIKELY = 1e-3


def _verify(file: BinaryIO) -> None:
    """torch writes checksums, unless told not to, but never reads them. Nor does it fill a tensor marked a folder."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.file_size and member.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY:
                raise zipfile.BadZipFile(f"{member.filename} is marked as a folder")
            if member.CRC:
                archive.read(member)


def read(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    with open(path, "rb") as file:
        try:
            if zipfile.is_zipfile(file):
                _verify(file)
            file.seek(0)
            state = torch.load(file, "cpu", weights_only=True)
        except Exception as error:  # A damaged pickle can raise anything.
            raise ValueError(f"{path} is truncated or damaged, or is not a saved state_dict") from error
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise ValueError(f"{path} holds a {type(state).__name__} that is not a state_dict")
    return state


def _kind(x: Any) -> Any:
    return (x.shape, x.dtype, x.layout, x.is_meta) if isinstance(x, Tensor) else type(x)


def _looks_padded(planes: Tensor, length: int) -> bool:
    """Whether the last input has the code 0, as padding does, in more outputs than chance would give it."""
    if length % 32 == 1 or not length:  # One input fewer would take a word fewer.
        return False
    is_zero = unpack(planes, length) == 0
    return bool(is_zero[:, -1].all() and is_zero.float().mean(1).prod() < _UNLIKELY)


def check(state: Mapping[str, Any], own: Mapping[str, Any], lengths: list[int], saved_lengths: Any) -> None:
    """`lengths` are the inputs of each weight. A state has its own only if it has kept its metadata."""
    header = state.get("format")
    if not isinstance(header, Tensor) or header.dim() != 1 or _kind(header[:2]) != _kind(own["format"]):
        raise ValueError("this is not the state of a quantised module: it has no format")
    (version, bits), own_bits = header[:2].tolist(), int(own["format"][1])
    if version != FORMAT:
        advice = "upgrade gnnopt to load it" if version > FORMAT else "there is no such format"
        raise ValueError(f"this quantised model was saved in format {version}; {advice}")
    if bits != own_bits:
        raise ValueError(f"this state has {bits} bits, and the module {own_bits}")
    for name, x in own.items():
        if name not in state or _kind(state[name]) != _kind(x):
            raise ValueError(f"the state is incomplete, or another model's: {name} is missing or of another shape")
    if extra := [name for name in state if name not in own]:
        raise ValueError(f"the state is another model's: this one has no {extra[0]}")
    if saved_lengths not in (None, lengths):
        raise ValueError(f"the state is another model's: its weights have {saved_lengths} inputs, not {lengths}")
    for number, length in enumerate(lengths):
        # Planes have one shape for any 32 lengths.
        if length % 32 and (state[f"matrices.{number}.planes"][..., -1] >> length % 32).any():
            raise ValueError(f"the state is another model's: weight {number} has more than {length} inputs")
    if saved_lengths is None:
        for number, length in enumerate(lengths):
            if _looks_padded(state[f"matrices.{number}.planes"], length):
                warnings.warn(
                    f"this state may be another model's: it does not record its widths, and weight {number} seems to "
                    f"have fewer than {length} inputs. If it is this model's, save its state_dict() again",
                    stacklevel=2,
                )
