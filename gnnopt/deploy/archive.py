"""The file: a zip whose first entry says which format the others are in."""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from gnnopt.disk import drafted
from gnnopt.plan import operators
from gnnopt.plan.decoding import TENSORS

FORMAT = operators.VERSION
MANIFEST = "gnnopt.json"

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, LookupError, TypeError, ValueError)


def packed(manifest: dict[str, Any], entries: Mapping[str, bytes]) -> bytes:
    first = json.dumps({"format": FORMAT, **manifest, "entries": sorted(entries)}, indent=1).encode()
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as file:
        for name, content in {MANIFEST: first, **entries}.items():
            method = zipfile.ZIP_STORED if name.startswith(TENSORS) else zipfile.ZIP_DEFLATED
            file.writestr(zipfile.ZipInfo(name), content, method)
    return stream.getvalue()


def write(path: Path, manifest: dict[str, Any], entries: Mapping[str, bytes]) -> None:
    """Whole or not at all, so that a file which is in use is never left half written."""
    with drafted(path) as draft:
        draft.write_bytes(packed(manifest, entries))


def unpacked(stream: IO[bytes], name: object) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest and every entry, checked against their sums."""
    try:
        with zipfile.ZipFile(stream) as file:
            manifest = json.loads(file.read(MANIFEST))
            if manifest["format"] <= FORMAT:
                return manifest, {name: file.read(name) for name in manifest["entries"]}
    except _DAMAGE as error:
        raise ValueError(f"{name} is truncated or damaged, or was not written by gnnopt.export") from error
    raise ValueError(f"{name} was saved in format {manifest['format']}; upgrade gnnopt to load it")


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, bytes]]:
    with open(path, "rb") as stream:
        return unpacked(stream, path)
