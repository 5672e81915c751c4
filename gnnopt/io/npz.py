"""NumPy archives."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from gnnopt.graph.graph import Graph
from gnnopt.memory import check_size

KEYS = ("src", "dst", "num_nodes")


def read_npz(path: Path) -> Graph:
    """The graph in a NumPy archive with the arrays `src`, `dst` and `num_nodes`."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if missing := [key for key in KEYS if key not in archive]:
                raise ValueError(f"no array named {' or '.join(missing)}; it holds {sorted(archive)}")
            assert archive.zip is not None
            members = [x for x in archive.zip.infolist() if x.filename.removesuffix(".npy") in KEYS]
            check_size(2 * sum(member.file_size for member in members), "unpacked, the graph")
            src, dst, count = (archive[key] for key in KEYS)
        if count.size != 1:
            raise ValueError(f"num_nodes must be one number, not an array of shape {count.shape}")
        return Graph(src, dst, count.item())
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError) as error:
        raise ValueError(f"{path}: this is not a readable .npz archive: {error}") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
