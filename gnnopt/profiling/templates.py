"""Self-contained HTML pages. They have no script, and Jinja escapes every name and path in them."""

from pathlib import Path
from typing import Any

import jinja2


def filled(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gnnopt.profiling", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(file_name=lambda where: Path(where).name)
    return environment.get_template(template).render(values)
