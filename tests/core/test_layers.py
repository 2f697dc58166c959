"""The package's shape: a core that stands alone, and imports that go one way. See docs/architecture.md."""

import ast
import graphlib
import re
import sys
from importlib.util import resolve_name
from pathlib import Path

from usage.commands import run

import deepcompile

PACKAGE = Path(deepcompile.__file__).parent
FEATURES = {"_features", "integrations"}
MAY_IMPORT = {
    "_torch": set(),
    "_hooks": set(),
    "_zero": {"_torch", "_hooks", "_module_hooks"},
    "_module_hooks": {"_torch", "_hooks", "_zero"},  # a part of _zero, which lies where pickled models look for it
    "_backend": {"_torch", "_hooks", "_zero"},
}
MODULES = {
    ".".join(("deepcompile", *file.relative_to(PACKAGE).with_suffix("").parts)): ast.parse(file.read_text())
    for file in PACKAGE.rglob("*.py")
}
PLAIN_STEP = """
import sys, torch, deepcompile
device = deepcompile.init_distributed()
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
optimizer = torch.optim.AdamW(model.parameters())
deepcompile.prepare(model, optimizer, zero_stage=3, param_dtype=torch.bfloat16)
deepcompile.compile_blocks(model)
model(torch.ones(2, 4)).sum().backward()
deepcompile.clip_grad_norm_(model, 1.0)
optimizer.step()
optimizer.zero_grad()
for name, module in list(sys.modules.items()):
    if name.split(".")[0] == "deepcompile":
        print("loaded", name, len(open(module.__file__).readlines()))
"""


def part_of(name):
    return name.split(".")[1]


def nodes_that_run(node):
    """All below it, less what only a type checker sees."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield child
            yield from nodes_that_run(child)


def imports_of(module, walk=ast.walk):
    """Full names, wherever in the file they are imported."""
    for node in walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{source}.{alias.name}" for alias in node.names)


def own_imports(modules, walk=ast.walk):
    return [(each, name) for each in modules for name in imports_of(each, walk) if name.startswith("deepcompile.")]


CORE = [module for module in MODULES if part_of(module) in MAY_IMPORT]


def test_the_core_imports_no_feature_even_for_types():
    assert {part_of(module) for module in CORE} == MAY_IMPORT.keys()
    assert [(module, name) for module, name in own_imports(CORE) if part_of(name) in FEATURES] == []


def test_the_cores_imports_go_one_way():
    def is_allowed(module, name):
        return part_of(name) in {part_of(module), *MAY_IMPORT[part_of(module)]}

    assert [pair for pair in own_imports(CORE, nodes_that_run) if not is_allowed(*pair)] == []


def test_no_files_import_each_other_in_a_circle():
    def module_of(name):
        parent = name.rpartition(".")[0]
        return next(
            (each for each in (name, f"{name}.__init__", parent, f"{parent}.__init__") if each in MODULES), name
        )

    sorter = graphlib.TopologicalSorter()
    for module, name in own_imports(MODULES, nodes_that_run):
        sorter.add(module, module_of(name))
    assert set(sorter.static_order()) >= {"deepcompile._interface", "deepcompile._torch.compat"}  # a circle raises


def test_one_folder_names_torchs_private_modules():
    def names_one(module):
        dotted = [ast.unparse(node) for node in ast.walk(MODULES[module]) if isinstance(node, ast.Attribute)]
        return any(re.match(r"torch(?!\.ops\.)(\.\w+)*\._[A-Za-z]", name) for name in [*imports_of(module), *dotted])

    assert {module.rpartition(".")[0] for module in MODULES if names_one(module)} == {"deepcompile._torch"}


def test_a_plain_step_loads_no_feature_and_at_most_6000_lines():
    output = run(sys.executable, "-c", PLAIN_STEP, PYTHONPATH=PACKAGE.parent)
    lines = {name: int(count) for name, count in re.findall(r"^loaded (\S+) (\d+)$", output, re.MULTILINE)}
    assert "deepcompile._backend.passes.gather_params" in lines
    assert [name for name in lines if FEATURES & set(name.split("."))] == []
    assert sum(lines.values()) <= 6000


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
