"""One HTML page that needs no other file. Every function here escapes the text it is given."""

import base64
from collections.abc import Iterable
from html import escape

from dro_transformer.report.text.tables import TextTable

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; margin: 2rem auto;
       max-width: 62rem; padding: 0 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.6rem; }
h2 { font-size: 1.25rem; margin-top: 2.5rem; border-bottom: 1px solid #ccc; }
.scroll { overflow-x: auto; margin: 1.25rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
caption { text-align: left; font-weight: 600; padding-bottom: .3rem; }
th, td { padding: .2rem .7rem; text-align: left; white-space: pre; }
th { border-bottom: 1px solid #555; vertical-align: bottom; }
tbody tr:nth-child(even) { background: #f3f5f7; }
img { max-width: 100%; }
pre { background: #f3f5f7; padding: .7rem; white-space: pre-wrap; }
"""
# Whatever a name or a label holds, the page runs no script and fetches nothing.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(title: str, parts: Iterable[str]) -> str:
    """Return the document around `parts`, which come from the other functions here."""
    return "\n".join(
        [
            "<!DOCTYPE html>",
            '<html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"{element('title', title)}<style>{_STYLE}</style></head><body>",
            element("h1", title),
            *parts,
            "</body></html>\n",
        ]
    )


def element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def bullets(items: Iterable[str]) -> str:
    return f"<ul>{''.join(element('li', item) for item in items)}</ul>"


def table(text: TextTable) -> str:
    head = "".join(element("th", column) for column in text.columns)
    body = "".join(f"<tr>{''.join(element('td', c) for c in row)}</tr>\n" for row in text.rows)
    return (
        f'<div class="scroll"><table>{element("caption", text.title)}'
        f"<thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>"
    )


def picture(png: bytes, description: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'{element("p", description)}<img alt="{escape(description)}" src="{source}">'
