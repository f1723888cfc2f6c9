"""Rules that hold for the package as a whole."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dro_transformer as dt
import dro_transformer.report

PACKAGE = Path(dt.__file__).parent
ORDER = ["_support", "data", "tables", "layers", "measures", "model", "control", "search", "robust"]
ORDER += ["refinement", "training", "certificates", "studies", "ecct", "report", "cli"]
HEAVY = {"torch", "ot", "cvxpy", "numba", "pandas", "matplotlib", "sklearn", "distributed"}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", ORDER)
def test_a_folder_imports_only_from_those_before_it(folder):
    allowed = {"_support", "ecct"} if folder == "ecct" else set(ORDER[: ORDER.index(folder) + 1])
    for path in (PACKAGE / folder).rglob("*.py"):
        for module in imported_modules(path):
            top, _, rest = module.partition(".")
            assert top != "experiments", path
            if top == "dro_transformer":
                assert (
                    rest.startswith(("_version", "_launch", "_migrations", "_pickling"))
                    or rest.split(".")[0] in allowed
                ), (
                    path,
                    module,
                )


def test_importing_and_help_load_no_heavy_library():
    script = (
        "import atexit, sys, dro_transformer, dro_transformer.ecct\n"
        "from dro_transformer.cli.app import main\n"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
        "main(['--help'])"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "compare" in run.stdout
    assert not HEAVY & set(run.stderr.split())


@pytest.mark.parametrize(
    ("module", "options"),
    [("torch", {"device": "cpu"}), ("distributed", {"client": "127.0.0.1:1"})],
)
def test_a_missing_extra_gives_its_install_command(module, options, monkeypatch):
    problem = dt.make_task("attention", actions=2).problem
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r'pip install "\.\[(torch|cluster)\]"'):
        dt.solve(problem, **options)


def test_the_reference_lists_every_public_name():
    reference = (
        (Path(__file__).parents[1] / "docs" / "reference.md").read_text(encoding="utf-8").split()
    )
    for module in (dt, dt.ecct, dro_transformer.report):
        names = set(module.__all__) - {"ecct", "report", "__version__"}
        assert {f"{module.__name__}.{name}" for name in names} <= set(reference)


def test_folders_use_only_what_the_others_hand_out():
    for path in PACKAGE.glob("*/**/*.py"):
        own = path.relative_to(PACKAGE).parts[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            top, *rest = ((isinstance(node, ast.ImportFrom) and node.module) or "").split(".")
            if (
                top == "dro_transformer"
                and rest
                and rest[0] not in (own, "_version", "_launch", "_migrations", "_pickling")
            ):
                assert PACKAGE.joinpath(*rest).is_dir(), (path, node.module)


def test_no_file_reads_the_private_parts_of_another():
    of_libraries = {"_replace", "_make", "_asdict", "_fields", "_getframe", "_exit"}
    for path in PACKAGE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {node.id for node in nodes if isinstance(node, ast.Name)}
        own |= {node.attr for node in attributes if ast.unparse(node.value) in ("self", "super()")}
        read = {node.attr for node in attributes if re.fullmatch(r"_[a-z]\w*", node.attr)}
        assert read <= own | of_libraries, path


def test_every_public_function_says_what_it_returns_and_has_an_example():
    for module in (dt, dt.ecct, dt.report):
        for function in filter(inspect.isfunction, (getattr(module, n) for n in module.__all__)):
            signature = inspect.signature(function)
            assert ">>>" in function.__doc__, function
            assert "Returns\n" in function.__doc__ or signature.return_annotation is None, function
            assert not re.search(r"\*\*\w+: Any", str(signature)), function
