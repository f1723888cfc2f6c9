"""The `ecct` group of commands, and `ecct bound`: the theorems for a code, class or decoder."""

from dataclasses import asdict, replace
from typing import Annotated, Any

from typer import Option, Typer

from dro_transformer import ecct
from dro_transformer._support import InputError, one_of, real_number
from dro_transformer.cli import ecct_decoders as shared
from dro_transformer.cli.console import Json, Overwrite, print_table
from dro_transformer.cli.ecct_decoders import number
from dro_transformer.cli.flags import add_command
from dro_transformer.ecct import NORMS, training_bound
from dro_transformer.report import plot_bounds, plot_mask

_DEFAULTS = {"d": 32, "m": 12_800}
_DEFAULT_EBN0 = 2.0
_SYMBOLS = ("n", "r", "L", "P", "d", "u", "T", "m", "rho", *NORMS)
_CLASSES = {1: "one layer, dense", 2: "one layer", 3: "T layers", 4: "T layers, AWGN"}
_TERMS = ("value", "status", "base", "complexity", "tail", "b_x", "log_argument", "log_lambda")
_SCOPE = (
    "The theorems cover only the analysed decoder, in a class fixed before training. They have no\n"
    "margin, so a small value, printed or repaired, can mislead; and a gap never exceeds 1.\n"
    "For a bound that holds for any trained decoder, run `ecct evaluate`."
)
_MEASURED = "These norms were measured after training, so the theorems' values are no certificate."


def bound(
    source: shared.CodeOptions,
    decoder: shared.DecoderFile = None,
    layers: Annotated[int | None, Option(min=1, help="T.", show_default="1")] = None,
    width: Annotated[int | None, Option(min=1, help="d.", show_default="32")] = None,
    expansion: Annotated[int | None, Option(min=1, help="u.", show_default="4")] = None,
    samples: Annotated[
        int | None, Option(min=1, help="Training words m.", show_default="12800")
    ] = None,
    ebn0: Annotated[float | None, Option(help="Eb/N0 in dB.", show_default="2")] = None,
    dense: shared.Dense = False,
    symbols: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="SYMBOL=VALUE",
            help=f"One of {', '.join(_SYMBOLS)}. Repeatable. Norms are 1 by default.",
        ),
    ] = None,
    delta: shared.Delta = 0.05,
    gap: Annotated[float, Option(help="Show the words that each theorem needs for this.")] = 1.0,
    constants: Annotated[bool, Option("--constants", help="List Lipschitz constants.")] = False,
    out: shared.FigureFolder = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Evaluate Theorems 1 to 4 for a code, or with the norms of a trained analysed decoder."""
    real_number(gap, "gap", positive=True)
    shared.refuse_to_overwrite_figures(out, ["bounds", "mask"], overwrite, [source.file, decoder])
    subject, trained = shared.load_subject(source, decoder)
    sizes = {"T": layers, "d": width, "u": expansion, "m": samples, "delta": delta}
    given = {name: size for name, size in sizes.items() if size is not None} | _parse_symbols(
        symbols or []
    )
    settings = _bound_settings(subject, trained, given, ebn0, dense)
    theorems = (1, 2, 3, 4) if "rho" in settings else (1, 2, 3)
    bounds = [ecct.generalization_bound(theorem, **settings) for theorem in theorems]
    result: dict[str, Any] = {
        "code": subject and shared.code_summary(subject),
        "settings": bounds[-1].settings,
        "gap": gap,
        "bounds": [_printed_terms(each) | _further_terms(each, gap, settings) for each in bounds],
        "dudley_integral": ecct.dudley_integral(**settings),
        "lipschitz_constants": {
            name: asdict(constant) | {"printed": constant.printed, "repaired": constant.repaired}
            for name, constant in ecct.lipschitz_constants(**settings).items()
        },
        "scope": _SCOPE + f"\n{_MEASURED}" * (trained is not None),
    }
    if source.matrix != "given":
        first = replace(source, matrix="given").load()
        rest = {name: value for name, value in given.items() if name not in ("r", "L", "P")}
        before = ecct.generalization_bound(3, **_bound_settings(first, None, rest, ebn0, dense))
        result["given_matrix"] = {name: before.settings[name] for name in "LP"} | _printed_terms(
            before
        )
    if trained is not None and (found := training_bound(trained, delta)):
        result["training_bound"], result["description_bits"] = found
        result["training_ebn0"] = trained.training.recipe.ebn0
    if json:
        shared.print_result("bound", result)
    else:
        _print_bounds(result, constants)
    shared.save_figures(out, {"bounds": lambda: plot_bounds(**settings)})
    if subject is not None:
        shared.save_figures(out, {"mask": lambda: plot_mask(subject)})


def _parse_symbols(symbols: list[str]) -> dict[str, Any]:
    """Read the items of --set, each of the form SYMBOL=VALUE."""
    values = {}
    for item in symbols:
        name, _, text = item.partition("=")
        name = one_of(name.strip(), "--set", _SYMBOLS)
        try:
            values[name] = int(text) if text.strip().isdecimal() else float(text)
        except ValueError:
            raise InputError(f"--set {item} gives no number. Write it like {name}=2.") from None
    return values


def _bound_settings(
    code: ecct.Code | None,
    decoder: ecct.Decoder | None,
    given: dict[str, Any],
    ebn0: float | None,
    dense: bool,
) -> dict[str, Any]:
    """Return the theorems' settings: the user's, over a decoder's norms or the defaults."""
    if ebn0 is not None and (code is None or "rho" in given):
        raise InputError("--ebn0 needs a code, for its rate, and replaces rho. Give only one way.")
    settings = (decoder.bound_settings() if decoder else _DEFAULTS) | given
    if code is None:
        length = settings.get("L") or settings.get("n", 0) + settings.get("r", 0)
        if not length or not (dense or "P" in settings):
            raise InputError("Give --code, --decoder, or sizes as in --set L=192 --set P=41.")
    else:
        length, settings["parity_check"] = code.tokens, code
        if ebn0 is not None or "rho" not in settings:
            settings["rho"] = ecct.noise_level(code, _DEFAULT_EBN0 if ebn0 is None else ebn0)
    return settings | {"P": length} if dense else settings


def _printed_terms(bound: ecct.Bound) -> dict[str, Any]:
    """Return a bound as the paper prints it, term by term, for JSON."""
    return {"theorem": bound.theorem} | {name: getattr(bound, name) for name in _TERMS}


def _further_terms(bound: ecct.Bound, gap: float, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the mask's factor, the repaired bounds, and the words needed to reach `gap`."""
    try:
        needed = ecct.samples_needed(gap, theorem=bound.theorem, **settings)
    except InputError:  # the settings are sound, so no number of words reaches the gap
        needed = None
    return {
        "contraction": bound.contraction,
        "repaired": bound.repaired,
        "restricted": bound.restricted and _printed_terms(bound.restricted),
        "samples_needed": needed,
    }


def _print_bounds(result: dict[str, Any], constants: bool) -> None:
    """Print the settings and the table of theorems, and the Lipschitz `constants` if asked."""
    settings = {name: value for name, value in result["settings"].items() if value is not None}
    sizes = (
        f"{name}={value:,}" if isinstance(value, int) else f"{name}={number(value)}"
        for name, value in settings.items()
        if name not in NORMS
    )
    print(*([f"{result['code']['name']}:"] if result["code"] else []), *sizes)
    print(*(f"{name}={number(settings[name])}" for name in NORMS), end="\n\n")
    rows = []
    for each in result["bounds"]:
        printed = [number(each["value"]), each["status"], number(each["b_x"])]
        rest = [number(each[name]) for name in ("repaired", "contraction", "samples_needed")]
        rows.append([f"{each['theorem']}: {_CLASSES[each['theorem']]}", *printed, *rest])
        if part := each["restricted"]:
            rows.append(
                ["   over b_x >= B_emb", number(part["value"]), part["status"], number(part["b_x"])]
            )
    needed = f"m for gap {result['gap']:g}"
    print_table(["theorem", "printed", "status", "b_x", "repaired", "contraction", needed], rows)
    if len(result["bounds"]) < 4:
        print("Theorem 4 needs --code, or n and rho.")
    if before := result.get("given_matrix"):
        print(
            f"The given matrix has L={before['L']:,} and P={before['P']:,}, and Theorem 3 gives "
            f"{number(before['value'])} on it."
        )
    if "training_bound" in result:
        found = result["training_bound"], result["description_bits"], result["bounds"][2]["value"]
        print(shared.training_bound_text(*found, result["training_ebn0"], settings["delta"]))
    if constants:
        listed = result["lipschitz_constants"].items()
        rows = [[name, number(each["printed"]), number(each["repaired"])] for name, each in listed]
        print_table(["weight", "printed", "repaired"], rows, "\nLipschitz constants of a logit")
        print(f"Dudley integral (at most 4): {number(result['dudley_integral'])}")
    print(f"\n{result['scope']}")


app = Typer(
    help="Transformer channel decoders: generalization bounds, training and error rates.",
    no_args_is_help=True,
)
add_command(app, bound, "code matrix decoder layers width samples ebn0 out")
add_command(app, shared.train, "code matrix kind steps cpu_seconds resume out")
add_command(app, shared.evaluate, "decoder code matrix ebn0 words out")
