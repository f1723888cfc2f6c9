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
from dro_transformer.data import Dataset
from dro_transformer.report import figures, tables
from dro_transformer.report.certificate import (
    certificate_notes,
    certificate_summary,
    certificate_table,
)
from dro_transformer.report.tables import TextTable
from dro_transformer.report.text import describe_problem, number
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
td:first-child { white-space: normal; }
.answer { background: #e8f1f8; border-left: .3rem solid #0072b2; padding: .1rem 1rem; }
.answer p:first-child { font-size: 1.15rem; font-weight: 600; }
th { border-bottom: 1px solid #555; vertical-align: bottom; }
tbody tr:nth-child(even) { background: #f3f5f7; }
img { max-width: 100%; }
pre { background: #f3f5f7; padding: .7rem; white-space: pre-wrap; }
@media (max-width: 30rem) { body { margin-top: 1rem; } table { font-size: .8rem; }
  th, td { padding: .2rem .25rem; } th { white-space: normal; } }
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
    """Return text inside one HTML tag."""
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
    """Return a description, and under it an image that is held in the page itself."""
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'{element("p", description)}<img alt="{escape(description)}" src="{source}">'


_OWN_FILES = (
    "report.html", "results.json", "results.csv", "repeats.csv", "model-radius-*.npz",
    "worst-case.npz", "risks.tex", "errors.tex", "repeats.tex", "certificate.tex",
    "certificate.csv", "risk.png", "risk.pdf", "differences.png", "differences.pdf",
    "worst-case.png", "worst-case.pdf", "flow.png", "flow.pdf", "floor-radius-*.npz",
    "recommended.npz", "baseline-*.npz", "answer-*.tex", "forecasts.p[nd][gf]", "shift.p[nd][gf]",
)  # fmt: skip
_LIBRARIES = ("numpy", "scipy", "numba", "pot", "cvxpy", "pandas", "matplotlib", "torch")


def earlier_results(folder: Path) -> list[Path]:
    """Return the files in a folder that have the names of a report's."""
    return [path for pattern in _OWN_FILES for path in sorted(folder.glob(pattern))]


def results_record(
    name: str, command: str, comparison: Comparison, repeats: Repeats | None
) -> dict[str, Any]:
    """Return the content of ``results.json``, but for its list of files."""
    record = comparison.to_dict() | {"data": name, "command": command, "versions": _versions()}
    return record | {"repeats": None if repeats is None else repeats.to_dict()}


def write_report(
    folder: Path, name: str, command: str, comparison: Comparison, repeats: Repeats | None
) -> None:
    """Write the report into an empty folder."""
    record = results_record(name, command, comparison, repeats)
    _write_models(folder, comparison)
    results = [row | {"name": "exact", "model": row["name"]} for row in record["results"]]
    _write_records(folder / "results.csv", [*results, *record["baselines"]])
    if repeats is not None:
        means = record["repeats"]
        _write_records(folder / "repeats.csv", [*means["means"], *means["baselines"]])
    parts = [element("p", describe_problem(name, comparison.problem, comparison.test_sets))]
    if comparison.shift is not None:
        parts[:0] = _recommendation(comparison)
        parts += _answer(folder, comparison)
    parts += _risks(folder, comparison, repeats)
    if comparison.shift is None:
        parts += _attack_and_flow(folder, comparison)
    parts += [*_certificate(folder, _featured(comparison)), *_settings(record)]
    title = "Which model to use" if comparison.shift else "Robust against empirical"
    write_text(folder / "report.html", page(f"{title}: {Path(name).name}", parts))
    record["files"] = sorted({"results.json", *(path.name for path in earlier_results(folder))})
    write_text(folder / "results.json", to_json(record) + "\n")


def _write_models(folder: Path, comparison: Comparison) -> None:
    """Save the Transformers, the floors' laws and, under a shift, the baselines."""
    for row in comparison.rows:
        if row.solution:
            row.solution.model.save(folder / f"model-radius-{row.ball.radius:.15g}.npz")
        elif row.model and comparison.shift:
            row.model.save(folder / f"baseline-{row.name.replace(' ', '-')}.npz")
        if row.floor is not None:
            write_dataset(folder / f"floor-radius-{row.ball.radius:.15g}.npz", row.floor.law)
    if (best := comparison.recommended) and best.model:
        best.model.save(folder / "recommended.npz")
        if best.worst and isinstance(best.worst.law, Dataset):
            write_dataset(folder / "worst-case.npz", best.worst.law)


def _recommendation(comparison: Comparison) -> Iterator[str]:
    """Yield the box that says which model to use."""
    lines = "".join(element("p", line) for line in tables.recommendation(comparison))
    yield f'<div class="answer">{lines}</div>'


def _answer(folder: Path, comparison: Comparison) -> Iterator[str]:
    """Yield the sections in the targets' units: errors, forecasts, and errors under shifts."""
    yield from (_saved_table(folder, table) for table in tables.answer_tables(comparison))
    yield bullets([*tables.answer_notes(comparison), "The model to use is in recommended.npz."])
    yield element("h2", "Predictions against the truth")
    centre = "test" if "test" in comparison.test_sets else "training"
    text = f"The best Transformer and the best baseline, on the last of the {centre} data."
    yield _saved_figure(folder / "forecasts", figures.plot_forecasts(comparison), text)
    if len(comparison.results) == 1:  # there is no radius but 0
        return
    yield element("h2", "Error against the size of the shift")
    text = f"No shift of that size gives a model a larger error on the {centre} samples."
    yield _saved_figure(folder / "shift", figures.plot_shift(comparison), text)


def _risks(folder: Path, comparison: Comparison, repeats: Repeats | None) -> Iterator[str]:
    """Yield the sections in the units of the box, with the means over any repeats."""
    yield element("h2", "Details" if comparison.shift else "Results")
    yield from (_saved_table(folder, table) for table in tables.detail_tables(comparison))
    yield bullets(tables.detail_notes(comparison))
    yield element("h2", "Risk against radius")
    text = "Lower is better. Where a worst case is only bracketed, a band shows its bounds."
    if any(result.floor for result in comparison.results):
        text += " No weights, depth or width bring the worst case below the floor."
    yield _saved_figure(folder / "risk", figures.plot_risks(comparison), text)
    if repeats is not None:
        yield _saved_table(folder, tables.repeats_table(repeats))
        text = f"Below zero, robust training wins. All else is from seed {repeats.seeds[0]}."
        yield _saved_figure(folder / "differences", figures.plot_differences(repeats), text)


def _attack_and_flow(folder: Path, comparison: Comparison) -> Iterator[str]:
    """Yield the figures of the empirical model's worst-case law, and of tokens in the layers."""
    data, featured = comparison.problem.data, _featured(comparison)
    empirical, worst = comparison.rows[0].solution, featured.empirical_worst
    assert empirical is not None
    assert featured.model is not None
    if featured.ball.radius and worst and isinstance(worst.law, Dataset):
        write_dataset(folder / "worst-case.npz", worst.law)
        yield element("h2", "The worst-case law")
        text = (
            f"Within {featured.name} of the training data, these moves raise the empirical "
            f"model's risk from {number(empirical.value)} to {number(worst.lower)}."
        )
        figure = figures.plot_worst_case(empirical.model, data, worst)
        yield _saved_figure(folder / "worst-case", figure, text)
    yield element("h2", "The flow of tokens")
    figure = figures.plot_flow({"empirical": empirical.model, featured.name: featured.model}, data)
    text = "Each line follows one token of a training sample through the layers."
    yield _saved_figure(folder / "flow", figure, text)


def _certificate(folder: Path, row: Result) -> Iterator[str]:
    """Yield the section on a row's certificate, without the routes under shift."""
    whole, title = row.certificate, row.name
    assert whole is not None
    tried = {name: r for name, r in whole.routes.items() if not r.quantity.startswith("shifted")}
    certificate = replace(whole, routes=tried)
    routes = TextTable("certificate", "The routes", *certificate_table(certificate))
    write_csv(folder / "certificate.csv", routes.columns, routes.rows)
    yield element("h2", f"The certificate ({title})")
    yield from (element("p", line) for line in certificate_summary(certificate))
    yield _saved_table(folder, routes)
    yield bullets(
        [*certificate_notes(certificate), "For bounds under shift, run certify on the model."]
    )


def _settings(record: dict[str, Any]) -> Iterator[str]:
    """Yield the section with the command, the settings and the versions."""
    yield element("h2", "To repeat this run")
    yield element("pre", record["command"])
    for title, values in (
        ("Settings", record["problem"] | record["ball"]),
        ("Versions", record["versions"]),
    ):
        rows = [[key, "-" if v is None else str(v)] for key, v in _flat(values).items()]
        yield html_table(TextTable(title, title, ["name", "value"], rows))


def _featured(comparison: Comparison) -> Result:
    """Return the recommended row, or else that of the middle radius, whatever its scores."""
    return comparison.recommended or comparison.results[len(comparison.results) // 2]


def _saved_table(folder: Path, table: TextTable) -> str:
    """Write a table as LaTeX, and return it as HTML."""
    write_text(folder / f"{table.name}.tex", table.to_latex())
    return html_table(table)


def _saved_figure(stem: Path, figure: "Figure", text: str) -> str:
    """Write a figure as PNG and PDF, and return it as HTML under `text`."""
    png, _ = figures.save_figure(figure, stem)
    return picture(png.read_bytes(), text)


def _write_records(path: Path, records: list[dict[str, Any]]) -> None:
    """Write every digit of some JSON records, with a column for each number in them."""
    rows = [_flat({"name": "exact"} | record, lists=True) for record in records]
    columns = list(dict.fromkeys(key for row in rows for key in row if row[key] is not None))
    write_csv(path, columns, [[row.get(key) for key in columns] for row in rows])


def _flat(record: dict[str, Any], lists: bool = False) -> dict[str, Any]:
    """Flatten nested dictionaries, and lists too if asked, into keys joined by underscores."""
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
    """Return the versions of this package, of Python and of the installed libraries."""
    found = {"dro-transformer": __version__, "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found
