"""Potentials in ASE.

calculator   atoms -> quantities -> a file, or a package's module -> results
packages     runs another package's calculator, and sees the call that it makes to its module
learning     finds by value what that call's arguments and results are, which gives an adapter
"""

try:
    from gnnopt.ase.calculator import Calculator
    from gnnopt.ase.exporting import export
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] not in ("ase", "vesin"):
        raise
    raise ModuleNotFoundError(f"gnnopt.ase needs {error.name}: pip install 'gnnopt[ase]'", name=error.name) from None

__all__ = ["Calculator", "export"]
