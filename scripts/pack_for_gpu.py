"""Packs what a GPU machine with no network lacks into .gpu/: python scripts/pack_for_gpu.py [DATA_DIR]

That machine needs torch, Triton, NumPy and PyG. Copy the checkout there with .gpu/, and run scripts/on_gpu.sh.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ("platformdirs", "pymetis")
"""For the CPU's kernel cache and partitioned batches."""
GRAPHS = (
    *("amazon_computers", "cnr2000", "copter2", "fb15k237", "github"),
    *("proteins", "road_fla", "shapes1024", "slashdot", "tolokers"),
)
MAX_BYTES = 56 * 2**20
"""With the checkout, that stays under 64 MiB."""
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")


def fill(folder: Path, data: Path | None, wheels: list[str], python: str) -> int:
    """Returns the bytes packed."""
    for name in GRAPHS if data else ():
        (folder / "data").mkdir(exist_ok=True)
        shutil.copyfile(Path(str(data), f"{name}.npz"), folder / "data" / f"{name}.npz")
    if wheels:
        target = ["--python-version", python, "--implementation", "cp", *(f"--platform={x}" for x in _PLATFORMS)]
        download = ["download", "-q", "--no-deps", "--only-binary=:all:", *target, "-d", str(folder / "wheels")]
        subprocess.run([sys.executable, "-m", "pip", *download, *wheels], check=True)
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", metavar="DATA_DIR", help="holds the graphs of docs/gpu.md")
    parser.add_argument("--wheels", nargs="*", default=list(WHEELS), help="fetched without their dependencies")
    parser.add_argument("--python", default="3.12", help="that machine's version")
    options = parser.parse_args()
    # A pack that fails leaves the last one as it was.
    with tempfile.TemporaryDirectory() as draft:
        try:
            size = fill(Path(draft), options.data, options.wheels, options.python)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SystemExit(f"error: {error}") from None
        if size > MAX_BYTES:
            raise SystemExit(f"error: the pack would take {size / 2**20:.0f} MiB; the limit is {MAX_BYTES >> 20}")
        shutil.rmtree(pack := ROOT / ".gpu", ignore_errors=True)
        shutil.copytree(draft, pack)
    print(f"{pack}: {size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
