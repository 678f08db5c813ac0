"""HTML and SVG with no template engine, which a plain install lacks."""

from collections.abc import Iterable
from html import escape

from tiered._base.text import printable


class Markup(str):
    """Text that is not escaped on its way into a tag."""


def tag(name: str, *children: str | Iterable[str], **attributes: str | float) -> Markup:
    """`font_size=13` becomes `font-size="13"`. An attribute with an empty text is left out."""
    flat = [each for child in children for each in ([child] if isinstance(child, str) else child)]
    inner = "".join(each if isinstance(each, Markup) else escape(printable(each)) for each in flat)
    for key, value in attributes.items():
        if text := escape(value) if isinstance(value, str) else f"{value:.4g}":
            name += f' {key.rstrip("_").replace("_", "-")}="{text}"'
    return Markup(f"<{name}>{inner}</{name.partition(' ')[0]}>")
