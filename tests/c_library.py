"""Calls a library through its header alone."""

import ctypes
import re

import numpy as np
import torch

_TYPES = {"uint8_t": ctypes.c_uint8, "int32_t": ctypes.c_int32, "int64_t": ctypes.c_int64}
_TYPES |= {"float": ctypes.c_float, "double": ctypes.c_double}


class Failure(Exception):
    """The code and the message."""


class Library:
    def __init__(self, folder, name):
        self.name, self.header = name, (folder / f"{name}.h").read_text()
        self.functions = ctypes.CDLL(str(folder / f"lib{name}.so"))
        self.inputs, self.outputs = (self._fields(kind) for kind in ("inputs", "outputs"))

    def _fields(self, kind):
        """Each with its type, and its sizes if it is an array."""
        body = re.search(rf"typedef struct {{([^}}]*)}} {self.name}_{kind};", self.header)[1]
        found = re.findall(r"(\w+) \*?(\w+);(?: /\* \[(.*?)\])?", body)
        return {name: (_TYPES[kind], sizes.split(", ") if sizes else None) for kind, name, sizes in found}

    def _struct(self, fields):
        listed = [(name, ctypes.POINTER(kind) if sizes else kind) for name, (kind, sizes) in fields.items()]
        return type("Struct", (ctypes.Structure,), {"_fields_": listed})()

    def prepared(self, given):
        """A size that is not given is its array's."""
        inputs = self._struct(self.inputs)
        inputs.arrays = {}
        for name, x in given.items():
            kind, sizes = self.inputs[name]
            if not sizes:
                setattr(inputs, name, x.item() if isinstance(x, torch.Tensor) else x)
                continue
            x = inputs.arrays[name] = np.ascontiguousarray(x.detach().numpy(), kind)
            setattr(inputs, name, x.ctypes.data_as(ctypes.POINTER(kind)))
            for size, length in zip(sizes, x.shape, strict=True):
                assert not size.isdigit() or int(size) == length
                if not size.isdigit() and size not in given:
                    setattr(inputs, size, length)
        return inputs

    def __call__(self, threads=1, **given):
        inputs, outputs, message = self.prepared(given), self._struct(self.outputs), ctypes.create_string_buffer(256)
        run, free = (getattr(self.functions, f"{self.name}_{verb}") for verb in ("run", "free"))
        if code := run(ctypes.byref(inputs), ctypes.byref(outputs), threads, message):
            raise Failure(code, message.value.decode())
        results, counts = {}, {size for _, sizes in self.outputs.values() for size in sizes or ()}
        for name, (kind, sizes) in self.outputs.items():
            shape = [int(size) if size.isdigit() else getattr(outputs, size) for size in sizes or ()]
            if name not in counts:
                x = getattr(outputs, name)
                results[name] = torch.tensor(np.ctypeslib.as_array(x, shape) if sizes else np.array(x, kind))
        free(ctypes.byref(outputs))
        return results
