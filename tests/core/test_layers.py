"""The package's shape: each layer imports only from those before it. See docs/architecture.md."""

import ast
import graphlib
import re
from importlib.util import resolve_name
from pathlib import Path

import deepcompile

PACKAGE = Path(deepcompile.__file__).parent
LAYERS = """_base _layout _comm _graph _model _module_hooks _optim _budget _replay _api _backend experimental
_checkpoint _tools integrations __init__ __main__""".split()  # noqa: SIM905
FILES = sorted(PACKAGE.rglob("*.py"))


def name_of(file):
    return ".".join(("deepcompile", *file.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(".__init__")


def layer_of(name):
    layer = f"{name}.".split(".")[1]
    return layer if layer in LAYERS else "__init__"


def imports_of(file):
    """Full names, wherever in the file they are imported."""
    package = name_of(file.with_name("__init__.py"))
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def own_imports(file):
    return [name for name in imports_of(file) if name.split(".")[0] == "deepcompile"]


def test_every_file_is_in_a_layer_and_few_are_loose():
    assert {file.relative_to(PACKAGE).parts[0].removesuffix(".py") for file in FILES} == set(LAYERS)
    assert len(list(PACKAGE.glob("*.py"))) <= 4 + 2


def test_imports_go_one_way():
    core = [file for file in FILES if layer_of(name_of(file)) != "integrations"]
    upwards = [
        (name_of(file), name)
        for file in core
        for name in own_imports(file)
        if LAYERS.index(layer_of(name)) > LAYERS.index(layer_of(name_of(file)))
    ]
    assert upwards == []


def test_no_files_import_each_other_in_a_circle():
    modules = {name_of(file): file for file in FILES if file.name != "__init__.py"}
    needs = {
        module: {name if name in modules else name.rpartition(".")[0] for name in own_imports(file)} & modules.keys()
        for module, file in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(modules)


def test_one_file_names_torchs_private_modules():
    def is_private(name):
        return re.match(r"torch(\.\w+)*\._[A-Za-z]", name) and not name.startswith("torch.ops.")

    def dotted_names(file):
        return [ast.unparse(node) for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Attribute)]

    users = [name_of(file) for file in FILES if any(map(is_private, [*imports_of(file), *dotted_names(file)]))]
    assert users == ["deepcompile._torch.compat"]


def test_the_runtimes_folders_include_one_way():
    allowed = {
        "comm": {"common.h", "comm"},
        "schedule": {"comm/channel.h", "undo.h", "schedule"},
        "store": {"common.h", "comm", "store"},
    }
    for folder, names in allowed.items():
        text = "".join(file.read_text() for file in (PACKAGE.parent / "csrc" / "compile" / folder).iterdir())
        included = re.findall(r'#include "(.*)"', text)
        assert included and all({name, name.split("/")[0]} & names for name in included), folder
