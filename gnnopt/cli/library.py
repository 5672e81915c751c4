"""`gnnopt library`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from gnnopt.cli import common


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def library(
    file: Annotated[Path, typer.Argument(metavar="FILE", exists=True, dir_okay=False, help="From gnnopt.export.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", file_okay=False, help="Where to write.")] = Path(),
    name: Annotated[str | None, _option("NAME", "Of the library and its functions. Default: the file's.")] = None,
    instructions: Annotated[str | None, _option("SET", "avx512, avx2, sse2 or neon. Default: this machine's.")] = None,
    openmp: Annotated[bool, typer.Option(help="Use OpenMP's threads and library, or else threads of its own.")] = True,
    kim: Annotated[bool, typer.Option("--kim", help="Make a KIM API portable model of a potential.")] = False,
    species: Annotated[str | None, _option("Al,N", "With --kim: the elements, in the model's order.")] = None,
    cutoff: Annotated[float | None, _option("LENGTH", "With --kim: in the model's unit.")] = None,
    length_unit: Annotated[str | None, _option("UNIT", "With --kim: Angstrom, Bohr or nm.")] = None,
    energy_unit: Annotated[str | None, _option("UNIT", "With --kim: eV, Hartree, kcal/mol or kJ/mol.")] = None,
) -> None:
    """Turn an exported file into a C library and its header, which need neither Python nor torch.

    With --kim, whatever the file does not record about the potential must be given, and overrides it.
    """
    stated = {"elements": species, "cutoff": cutoff, "length_unit": length_unit, "energy_unit": energy_unit}
    stated = {key: x for key, x in stated.items() if x is not None}
    if stated and not kim:
        raise typer.BadParameter("--species, --cutoff and the units go with --kim")
    with common.working() as progress:
        progress("Building the library")
        from gnnopt.library import building, program

        if name is not None and name != building.identifier(name):
            raise typer.BadParameter(
                f"--name must be letters, digits and single underscores, as {building.identifier(name)}"
            )
        name, settings = name or building.identifier(file.stem), building.Settings(instructions, openmp)
        loaded = program.opened(file)
        if not kim:
            written = building.write_library(program.Program(loaded), name, out, settings)
            report = f"Wrote {written[0]}, {written[0].stat().st_size:,} bytes, and {written[1]}."
        else:
            from gnnopt.library.kim import write_model

            path, hops = write_model(loaded, potential := _potential(loaded.potential, stated), name, out, settings)
            reach = f"{hops} x {potential.cutoff:g} {potential.length_unit}"
            report = (
                f"Wrote {path}. Its influence distance is {reach}.\nSet KIM_API_PORTABLE_MODELS_DIR={out.absolute()}, "
            )
            report += f"and in LAMMPS use: pair_style kim {name}"
    typer.echo(report)


def _potential(recorded: Any, stated: dict[str, Any]) -> Any:
    from gnnopt.deploy.potential import SYMBOLS, Potential

    if "elements" in stated:
        symbols = stated["elements"].replace(",", " ").split()
        if unknown := [x for x in symbols if x not in SYMBOLS]:
            raise typer.BadParameter(f"--species has {unknown[0]!r}, which is no element's symbol")
        stated = stated | {"elements": [SYMBOLS.index(x) + 1 for x in symbols]}
    if recorded is None and "cutoff" not in stated:
        raise typer.BadParameter("the file records no cutoff. Give --cutoff, and --species")
    return dataclasses.replace(recorded, **stated) if recorded else Potential(**stated)
