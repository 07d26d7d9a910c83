"""Imports point one way, and the golden model stands alone."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import kimi_ref

PACKAGE = Path(kimi_ref.__file__).parent
# Each part may import those on earlier lines.
LEVELS = [
    {"errors"},
    {"config", "files", "backends.interpreter", "limits", "progress"},
    {"common", "presets", "settings"},
    {"fast"},
    {"text", "vision"},
    {"generation", "planning"},
    {"model"},
    {"media", "weights"},
    {"parity"},
    {"export", "testing"},
    {"backends"},
    {"pytest_plugin"},
    {"cli"},
    {"__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}
GOLDEN = {"common", "fast", "generation", "model", "planning", "text", "vision"}


def part_of(names):
    return longer if (longer := ".".join(names[:2])) in LEVEL else names[0]


def sources(parts=None):
    for path in sorted(PACKAGE.rglob("*.py")):
        part = part_of(path.relative_to(PACKAGE).with_suffix("").parts)
        if part != "__init__" and (parts is None or part in parts):
            yield path, part, ast.parse(path.read_text(encoding="utf-8"))


def imports(tree):
    """Each import as its dotted parts, wherever in the file it stands."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def docstrings(tree):
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.Expr))
    return [node.value for node in statements if isinstance(node.value, ast.Constant)]


def test_imports_point_one_way():
    sideways = {("files", "limits"), ("media", "weights")}
    for path, part, tree in sources():
        assert part in LEVEL, f"give {part} its place in LEVELS"
        for package, *inner in (name for name in imports(tree) if len(name) > 1):
            if package == "kimi_ref" and (target := part_of(inner)) in LEVEL.keys() - {part}:
                lower = LEVEL[target] < LEVEL[part] or (part, target) in sideways
                assert lower, f"{path} imports {target}"


def module_imports():
    """Each module -> the package's modules that it imports, with imports inside functions."""
    names = {
        path: ".".join(path.relative_to(PACKAGE).with_suffix("").parts) for path, _, _ in sources()
    }
    known = {name.removesuffix(".__init__"): name for name in names.values()}
    for path, _, tree in sources():
        ours = (parts[1:] for parts in imports(tree) if parts[0] == "kimi_ref")
        found = (known.get(".".join(parts), known.get(".".join(parts[:-1]))) for parts in ours)
        yield names[path], set(found) - {None, names[path]}


@pytest.mark.parametrize("depth", [2, None], ids=["folders", "files"])
def test_there_is_no_import_cycle(depth):
    graph = {}
    for module, imported in module_imports():
        node, *targets = (".".join(name.split(".")[:depth]) for name in (module, *imported))
        graph.setdefault(node, set()).update(set(targets) - {node})
    order = list(TopologicalSorter(graph).static_order())  # raises, naming the cycle
    assert order.index("errors") < order.index("parity.diff")


def test_the_golden_model_imports_only_torch_einops_and_its_config():
    pure = {"collections", "functools", "inspect", "itertools", "math", "typing"}
    for path, _, tree in sources(GOLDEN):
        for package, *inner in imports(tree):
            own = package == "kimi_ref" and inner[0] in {*GOLDEN, "config"}
            assert own or package in {"torch", "einops", *pure}, f"{path} imports {package} {inner}"


def test_the_golden_model_never_tests_a_releases_name():
    named = re.compile(r"kimi[-_]|\bk[23]\b|k25|k31|deepseek|^release$|^model_type$", re.I)
    for path, _, tree in sources(GOLDEN):
        prose = docstrings(tree)
        for node in ast.walk(tree):
            text = node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None)
            if isinstance(text, str) and node not in prose:
                assert not named.search(text), f"{path}:{node.lineno}"


def test_the_equations_hold_no_checks_and_no_branches_for_export():
    bookkeeping = {"checks", "generation", "geometry", "layout", "planning", "prompt", "sequences"}
    for path, _, tree in sources(GOLDEN - {"fast"}):
        if path.stem not in bookkeeping:
            assert not any(isinstance(node, ast.Raise) for node in ast.walk(tree)), path
            assert not re.search("check_shapes|is_exporting", ast.unparse(tree)), path


def test_importing_the_package_does_not_import_torch():
    script = "import sys, kimi_ref; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent).returncode == 0


def test_the_top_of_the_repository_has_what_users_look_for_and_one_manifest():
    root = Path(__file__).parents[2]
    wanted = "pyproject.toml kimi_ref tests notebooks weights_manifest.json README.md CHANGELOG.md"
    assert [name for name in wanted.split() if not (root / name).exists()] == []
    assert not (root / "weights_manifest.json").is_symlink()
    assert (root / "kimi_ref/weights_manifest.json").samefile(root / "weights_manifest.json")
