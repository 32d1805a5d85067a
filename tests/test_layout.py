import ast
from collections import Counter

import pytest

import hf_debias
import runs

LEAVES = {"errors", "config_fields", "cache", "outputs"}
# Each package may import those in the lists before it, and the leaves.
LAYERS = [
    ["data", "pathways", "serialization"],
    ["evaluation", "objectives", "features"],
    ["processing"],
    ["backbones"],
    ["hub"],
    ["model"],
    ["training"],
    ["cli"],
]
ALLOWED_IMPORTS = {
    name: {lower for layer in LAYERS[:index] for lower in layer} for index, names in enumerate(LAYERS) for name in names
} | {leaf: set() for leaf in sorted(LEAVES)}
ALLOWED_IMPORTS["backbones"] -= {"objectives", "evaluation"}
MAX_FILES_PER_PACKAGE = 16


def list_imported_packages(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{prefix}{alias.name}".split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "hf_debias" and name[1:] != ["__version__"])


@pytest.mark.parametrize("part", ALLOWED_IMPORTS)
def test_package_imports_only_lower_layers(part):
    package = runs.ROOT / "hf_debias"
    files = [*package.glob(f"{part}.py"), *package.glob(f"{part}/**/*.py")]
    assert files
    assert {name for file in files for name in list_imported_packages(file)} <= ALLOWED_IMPORTS[part] | LEAVES | {part}


def test_the_package_and_the_commands_that_need_no_model_do_not_import_torch():
    program = """
import sys, hf_debias, hf_debias.cli
assert "numpy" not in sys.modules
import hf_debias.cli.audit, hf_debias.cli.compare, hf_debias.cli.evaluate, hf_debias.cli.split
print("torch" in sys.modules)
"""
    assert runs.run_python("-c", program).stdout.strip() == "False"


def test_every_public_name_exists():
    assert all(callable(getattr(hf_debias, name)) for name in hf_debias.__all__)


def test_packages_have_few_modules():
    module_counts = Counter(path.parent for path in (runs.ROOT / "hf_debias").rglob("*.py"))
    assert [directory for directory, count in module_counts.items() if count > MAX_FILES_PER_PACKAGE] == []
