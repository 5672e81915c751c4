"""Time and peak memory of `load_graph` on ten million edges with each kind of id, and the time of `gnnopt --help`.

A fresh process loads each file. The peak includes Python, torch and the graph. The time leaves out importing torch.
"""

import argparse
import contextlib
import gzip
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

LOAD_SECONDS, PEAK_BYTES, HELP_SECONDS = 5.0, 0.6 * 2**30, 0.5

IDS: dict[str, Callable[[int], Any]] = {
    "integers.txt": str,
    "sparse-integers.csv.gz": lambda i: str(1009 * i),
    "names.csv": "user{}".format,
    "quoted-names.csv": '"Doe, José {}"'.format,
    "uuids.tsv": lambda i: str(uuid.uuid5(uuid.NAMESPACE_OID, str(i))),
    "urls.csv": lambda i: f"https://example.org/{'wiki/' * (i % 5)}page_{i}",
    "integers.parquet": int,
    "names.parquet": "user{}".format,
}
"""Each file's name, and its id for a node's number."""


def write(path: Path, edges: int) -> None:
    nodes = max(edges // 10, 1)
    ids = np.array(list(map(IDS[path.name], range(nodes))), object)
    src, dst = ids[np.random.default_rng(0).integers(nodes, size=(2, edges))]
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"source": src, "target": dst}), path)
        return
    separator = {".txt": " ", ".tsv": "\t"}.get(path.suffix, ",")
    with gzip.open(path, "wb", 1) if path.suffix == ".gz" else path.open("wb") as file:
        file.write(f"source{separator}target\n".encode())
        for start in range(0, edges, 2**18):
            rows = zip(src[start : start + 2**18], dst[start : start + 2**18], strict=True)
            file.write("\n".join([*map(separator.join, rows), ""]).encode())


def load(path: Path, edges: int) -> tuple[float, int, int]:
    """Seconds, and the resident bytes before and at the peak."""
    from gnnopt import load_graph
    from gnnopt.profiling.measure import status_bytes

    before, start = status_bytes("VmRSS"), time.perf_counter()
    if load_graph(path).num_edges != edges:
        raise SystemExit(f"{path.name} did not give {edges:,} edges")
    return time.perf_counter() - start, before, status_bytes("VmHWM")


def in_fresh_process(work: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *args).result()


def help_seconds() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "gnnopt", "--help"], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", metavar="FILE", help=f"Any of {', '.join(IDS)}. Default: all.")
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3, help="With 0, the files are only written.")
    parser.add_argument("--folder", type=Path, help="Keep the files here for another run.")
    options = parser.parse_args()
    if unknown := set(options.files) - set(IDS):
        parser.error(f"there is no file {min(unknown)!r}")

    seconds = statistics.median(help_seconds() for _ in range(5))
    print(f"{'gnnopt --help':24}{seconds:5.2f} s")
    missed = ["gnnopt --help"] * (seconds > HELP_SECONDS)
    with contextlib.nullcontext(options.folder) if options.folder else tempfile.TemporaryDirectory() as folder:
        for name in options.files or IDS:
            if not (path := Path(folder, name)).exists():
                in_fresh_process(write, path, options.edges)
            if runs := [in_fresh_process(load, path, options.edges) for _ in range(options.repeats)]:
                seconds, before, peak = map(statistics.median, zip(*runs, strict=True))
                sizes = f"peak {peak / 2**20:4.0f} MiB, from {before / 2**20:.0f}"
                print(f"{name:24}{seconds:5.2f} s  {sizes}; file {path.stat().st_size / 2**20:.0f} MiB", flush=True)
                missed += [name] * (seconds > LOAD_SECONDS or peak > PEAK_BYTES)
            if not options.folder:
                path.unlink()
    sys.exit(f"Over the target: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
