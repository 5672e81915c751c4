"""Reads a saved state, and decides whether it is one module's before any of it is copied."""

import os
import stat
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor

from gnnopt.quant.codes import unpack

FORMAT = 2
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


def _infer_length(planes: Tensor, length: int) -> int:
    """Of a weight that has as many words as one of `length` inputs. Its padding has the code 0.

    Last inputs with that code in every output are taken for padding, unless chance may well have given it to them.
    """
    is_zero = unpack(planes, 32 * planes.shape[2]) == 0
    used = max(int((~is_zero.all(0)).nonzero()[-1:].sum()) + 1, is_zero.shape[1] - 31)
    chance = float(is_zero[:, :used].double().mean(1).prod()) ** max(length - used, 0)
    return used if used > length or chance < _UNLIKELY else length


def check(state: Mapping[str, Any], own: Mapping[str, Any], noted_lengths: list[int] | None) -> None:
    """A state of format 1 has no `lengths`. It may have noted them in its metadata, which a plain dict loses."""
    header = state.get("format")
    if not isinstance(header, Tensor) or header.dim() != 1 or _kind(header[:2]) != _kind(own["format"]):
        raise ValueError("this is not the state of a quantised module: it has no format")
    (version, bits), own_bits, lengths = header[:2].tolist(), int(own["format"][1]), own["lengths"].tolist()
    if not 1 <= version <= FORMAT:
        advice = "upgrade gnnopt to load it" if version > FORMAT else "there is no such format"
        raise ValueError(f"this quantised model was saved in format {version}; {advice}")
    if bits != own_bits:
        raise ValueError(f"this state has {bits} bits, and the module {own_bits}")
    if extra := [name for name in state if name not in own]:
        raise ValueError(f"the state is another model's: this one has no {extra[0]}")
    for name, x in own.items():
        if _kind(state.get(name, x if (name, version) == ("lengths", 1) else None)) != _kind(x):
            raise ValueError(f"the state is incomplete, or another model's: {name} is missing or of another shape")
    if (given := state["lengths"].tolist() if "lengths" in state else noted_lengths) not in (None, lengths):
        raise ValueError(f"the state is another model's: its weights have {given} inputs, not {lengths}")
    for number, length in enumerate(lengths):
        # Planes have one shape for any 32 lengths.
        found = _infer_length(state[f"matrices.{number}.planes"], length)
        if found > length:
            raise ValueError(f"the state is another model's: weight {number} has more than {length} inputs")
        if found < length and given is None:
            raise ValueError(
                f"the state is another model's: weight {number} seems to have {found} inputs, not {length}. Format 1 "
                f"does not record that. If it is this model's, set state['lengths'] = torch.tensor({lengths})"
            )
