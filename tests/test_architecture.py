"""The structural rules of docs/architecture.md."""

import ast
import graphlib
from collections import Counter

import pytest
from audio_factories import REPOSITORY_ROOT

import agerouter

# A package imports only from its own level and earlier ones. "" is agerouter/__init__.py.
PACKAGE_LEVELS = [
    ["errors", "escaping", "paths", "languages", "progress", "storage", "cache", "parallel"],
    ["types"],
    ["audio", "text"],
    ["formats"],
    ["corpus", "scoring"],
    ["runtime"],
    ["engines"],
    ["speakers"],
    ["bundle"],
    ["pipeline"],
    ["evaluation"],
    ["training"],
    ["integrations", "server"],
    [""],
    ["experiments"],
    ["cli"],
    ["__main__"],
]
CONCRETE_ENGINE_PACKAGES = ("agerouter.engines.parakeet", "agerouter.engines.whisper")
DEVICE_ATTRIBUTES = {"is_cpu", "is_cuda", "is_accelerator"}


def parse_modules():
    trees = {}
    for path in REPOSITORY_ROOT.glob("agerouter/**/*.py"):
        parts = path.relative_to(REPOSITORY_ROOT).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        trees[module] = ast.parse(path.read_bytes())
    return trees


SYNTAX_TREES = parse_modules()


def find_imports(module):
    """Return the modules that `module` imports, including inside functions and for types."""
    imported_modules = set()
    for node in ast.walk(SYNTAX_TREES[module]):
        if isinstance(node, ast.Import):
            imported_modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                imported_modules.add(submodule if submodule in SYNTAX_TREES else node.module)
    return imported_modules


INTERNAL_IMPORTS = {module: find_imports(module) & SYNTAX_TREES.keys() for module in SYNTAX_TREES}
IMPORT_PAIRS = [
    (module, imported)
    for module, imported_modules in INTERNAL_IMPORTS.items()
    for imported in imported_modules
]


def get_package(module):
    return f"{module}.".split(".")[1]


def get_level(module):
    package = get_package(module)
    return next(level for level, packages in enumerate(PACKAGE_LEVELS) if package in packages)


def test_imports_follow_the_package_order():
    violations = [pair for pair in IMPORT_PAIRS if get_level(pair[1]) > get_level(pair[0])]
    assert violations == []


def test_imports_have_no_cycle():
    sorted_modules = graphlib.TopologicalSorter(INTERNAL_IMPORTS).static_order()
    assert set(sorted_modules) == set(SYNTAX_TREES)


def test_concrete_engines_are_imported_only_by_engines_and_benchmarks():
    importers = {
        module for module, imported in IMPORT_PAIRS if imported.startswith(CONCRETE_ENGINE_PACKAGES)
    }
    allowed_prefixes = (*CONCRETE_ENGINE_PACKAGES, "agerouter.experiments.benchmarks")
    assert [module for module in importers if not module.startswith(allowed_prefixes)] == []


def test_types_do_not_import_torch():
    modules = [module for module in SYNTAX_TREES if get_package(module) == "types"]
    assert [module for module in modules if "torch" in find_imports(module)] == []


@pytest.mark.parametrize(
    "module", sorted(name for name in SYNTAX_TREES if name.endswith((".network", ".search")))
)
def test_network_has_no_device_check(module):
    nodes = ast.walk(SYNTAX_TREES[module])
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert attributes.isdisjoint(DEVICE_ATTRIBUTES)


def test_class_names_are_unique():
    name_counts = Counter()
    for tree in SYNTAX_TREES.values():
        name_counts.update(node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in name_counts.items() if count > 1] == []


@pytest.mark.parametrize("name", agerouter.__all__)
def test_public_name_is_importable(name):
    assert getattr(agerouter, name).__name__ == name
