"""Everything that `compare --out` writes: models, JSON, tables, figures and the HTML page."""

import base64
import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from html import escape
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dro_transformer._support import to_json, write_text
from dro_transformer._version import __version__
from dro_transformer.certificates import Certificate
from dro_transformer.data import Dataset
from dro_transformer.report.certificate import (
    certificate_notes,
    certificate_summary,
    certificate_table,
)
from dro_transformer.report.figures import (
    plot_differences,
    plot_flow,
    plot_risks,
    plot_worst_case,
    save_figure,
)
from dro_transformer.report.text import (
    TextTable,
    comparison_notes,
    comparison_tables,
    describe_problem,
    number,
)
from dro_transformer.studies import Comparison, Repeats, Result
from dro_transformer.tables import write_csv, write_dataset

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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


def html_table(text: TextTable) -> str:
    head = "".join(element("th", column) for column in text.columns)
    body = "".join(f"<tr>{''.join(element('td', c) for c in row)}</tr>\n" for row in text.rows)
    return (
        f'<div class="scroll"><table>{element("caption", text.title)}'
        f"<thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>"
    )


def picture(png: bytes, description: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'{element("p", description)}<img alt="{escape(description)}" src="{source}">'


_OWN_FILES = (
    "report.html", "results.json", "results.csv", "repeats.csv", "model-radius-*.npz",
    "worst-case.npz", "risks.tex", "errors.tex", "repeats.tex", "certificate.tex",
    "certificate.csv", "risk.png", "risk.pdf", "differences.png", "differences.pdf",
    "worst-case.png", "worst-case.pdf", "flow.png", "flow.pdf", "floor-radius-*.npz",
)  # fmt: skip
_LIBRARIES = ("numpy", "scipy", "numba", "pot", "cvxpy", "pandas", "matplotlib", "torch")


def earlier_results(folder: Path) -> list[Path]:
    """Return the files in a folder that have the names of a report's."""
    return [path for pattern in _OWN_FILES for path in sorted(folder.glob(pattern))]


def results_record(
    name: str, command: str, comparison: Comparison, repeats: Repeats | None
) -> dict[str, Any]:
    record = comparison.to_dict() | {"data": name, "command": command, "versions": _versions()}
    return record | {"repeats": None if repeats is None else repeats.to_dict()}


def write_report(
    folder: Path, name: str, command: str, comparison: Comparison, repeats: Repeats | None
) -> None:
    """Write the report into an empty folder."""
    record = results_record(name, command, comparison, repeats)
    for result in comparison.results:
        result.solution.model.save(folder / f"model-radius-{result.ball.radius:.15g}.npz")
        if result.floor is not None:
            write_dataset(folder / f"floor-radius-{result.ball.radius:.15g}.npz", result.floor.law)
    _write_records(folder / "results.csv", [*record["results"], *record["baselines"]])
    if repeats is not None:
        means = record["repeats"]
        _write_records(folder / "repeats.csv", [*means["means"], *means["baselines"]])
    parts = [
        element("p", describe_problem(name, comparison.problem, comparison.test_sets)),
        *_results(folder, comparison, repeats),
        *_details(folder, comparison),
        *_settings(record),
    ]
    write_text(folder / "report.html", page(f"Robust against empirical: {name}", parts))
    record["files"] = sorted({"results.json", *(path.name for path in earlier_results(folder))})
    write_text(folder / "results.json", to_json(record) + "\n")


def _results(folder: Path, comparison: Comparison, repeats: Repeats | None) -> Iterator[str]:
    yield element("h2", "Results")
    for table in comparison_tables(comparison, repeats):
        yield _table(folder, table)
    yield bullets(comparison_notes(comparison, repeats))
    yield element("h2", "Risk against radius")
    text = "Lower is better. Where a worst case is only bracketed, a band shows its bounds."
    if any(result.floor for result in comparison.results):
        text += " No weights, depth or width bring the worst case below the floor."
    yield _figure(folder / "risk", plot_risks(comparison), text)
    if repeats is not None:
        text = "Below zero, robust training wins."
        yield _figure(folder / "differences", plot_differences(repeats), text)


def _details(folder: Path, comparison: Comparison) -> Iterator[str]:
    data, empirical = comparison.problem.data, comparison.results[0].solution.model
    featured = _featured(comparison)
    radius, worst = featured.ball.radius, featured.empirical_worst
    if radius and isinstance(worst.law, Dataset):
        write_dataset(folder / "worst-case.npz", worst.law)
        yield element("h2", "The worst-case law")
        text = (
            f"Within radius {radius:g} of the training data, these moves raise the empirical "
            f"model's risk from {number(comparison.results[0].solution.value)} to "
            f"{number(worst.lower)}."
        )
        yield _figure(folder / "worst-case", plot_worst_case(empirical, data, worst), text)
    yield element("h2", "The flow of tokens")
    title = f"radius {radius:g}" if radius else "empirical"
    models = {"empirical": empirical, title: featured.solution.model}
    text = "Each line follows one token of a training sample through the layers."
    yield _figure(folder / "flow", plot_flow(models, data), text)
    yield from _certificate(folder, featured.certificate, title)


def _certificate(folder: Path, whole: Certificate, title: str) -> Iterator[str]:
    tried = {name: r for name, r in whole.routes.items() if not r.quantity.startswith("shifted")}
    certificate = replace(whole, routes=tried)
    routes = TextTable("certificate", "The routes", *certificate_table(certificate))
    write_csv(folder / "certificate.csv", routes.columns, routes.rows)
    yield element("h2", f"The certificate ({title})")
    yield from (element("p", line) for line in certificate_summary(certificate))
    yield _table(folder, routes)
    yield bullets(
        [*certificate_notes(certificate), "For bounds under shift, run certify on the model."]
    )


def _settings(record: dict[str, Any]) -> Iterator[str]:
    yield element("h2", "To repeat this run")
    yield element("pre", record["command"])
    for title, values in (
        ("Settings", record["problem"] | record["ball"]),
        ("Versions", record["versions"]),
    ):
        rows = [[key, "-" if v is None else str(v)] for key, v in _flat(values).items()]
        yield html_table(TextTable(title, title, ["name", "value"], rows))


def _featured(comparison: Comparison) -> Result:
    """Return the result at the chosen radius or else at the middle one, whatever its scores."""
    results = comparison.results
    chosen = (r for r in results[1:] if r.ball.radius == comparison.chosen_radius)
    return next(chosen, results[len(results) // 2])


def _table(folder: Path, table: TextTable) -> str:
    write_text(folder / f"{table.name}.tex", table.to_latex())
    return html_table(table)


def _figure(stem: Path, figure: "Figure", text: str) -> str:
    png, _ = save_figure(figure, stem)
    return picture(png.read_bytes(), text)


def _write_records(path: Path, records: list[dict[str, Any]]) -> None:
    """Write every digit of some JSON records, with a column for each number in them."""
    rows = [_flat({"name": "exact"} | record, lists=True) for record in records]
    columns = list(dict.fromkeys(key for row in rows for key in row if row[key] is not None))
    write_csv(path, columns, [[row.get(key) for key in columns] for row in rows])


def _flat(record: dict[str, Any], lists: bool = False) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        value = value.tolist() if hasattr(value, "tolist") else value
        if lists and isinstance(value, list | tuple):
            value = dict(enumerate(value, start=1))
        if isinstance(value, dict):
            flat |= {f"{key}_{inner}": item for inner, item in _flat(value, lists).items()}
        else:
            flat[key] = value
    return flat


def _versions() -> dict[str, str]:
    found = {"dro-transformer": __version__, "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found
