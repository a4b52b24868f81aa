"""Filling in a report's page. Whatever comes from the user's data is escaped."""

from pathlib import Path
from typing import Any

from batchwright._engine.core.errors import printable

_SAMPLE_SEGMENTS = 4
_MOST_GROUPS = 25


def render_page(name: str, facts: dict[str, Any]) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "basename": lambda path: Path(path).name,  # Pages get passed around; folders are private.
        "number": lambda value: "–" if value is None else f"{value:,.0f}",
        "percent": lambda value: "–" if value is None else f"{value:.1%}",
    }
    return environment.get_template(name).render(facts, most_segments=_SAMPLE_SEGMENTS, most_groups=_MOST_GROUPS)
