"""`render` fills in the HTML templates of reports, in which a user's names and cells stay text."""

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from harness.runtime import console


def render(template: Path, /, **values: Any) -> str:
    """Return the page that a template makes of these values. Each is escaped, unless it is `Markup`."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template.parent),
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else console.plain(value),
    )
    return templates.get_template(template.name).render(**values)
