"""The structure that docs/internals/architecture.md describes, read from the source."""

import ast
import graphlib
import importlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sparge_rocm
from sparge_rocm.backends import dispatch

PACKAGE = Path(sparge_rocm.__file__).parent
LAYERS = [
    {"_core"},
    {"_patterns"},
    {"_validate"},
    {"reference"},
    {"backends"},
    {"_ops"},
    {"_api"},
    {"_calibration"},
    {"distributed"},
    {"integrations", "compat"},
    {"cli"},
    {"__main__"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
APART = {"codegen": set(), "emulator": {"_core", "codegen"}, "_old_modules": set()}
ANYWHERE = (
    ["_version"],
    ["codegen", "_storage"],
    ["codegen", "_turns"],
)  # the standard library only
BACKENDS = ("ck", "triton", "torch")


def name_of(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


FILES = {name_of(x): x for x in (*PACKAGE.rglob("*.py"), *PACKAGE.glob("codegen/*.py"))}
EXTENSIONS = {name_of(stub) for stub in PACKAGE.rglob("*.pyi")}


def imports_of(module):
    """Every import of the package, also within functions and under TYPE_CHECKING."""
    path = FILES[module]
    parent = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (x.name for x in node.names if x.name.startswith("sparge_rocm"))
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
            for alias in node.names if source.startswith("sparge_rocm") else ():
                member = f"{source}.{alias.name}"
                yield member if member in FILES or member in EXTENSIONS else source


IMPORTS = {module: set(imports_of(module)) for module in FILES}
EDGES = [
    (module.split(".")[1:], target.split(".")[1:])
    for module, targets in IMPORTS.items()
    for target in targets
    if module != "sparge_rocm"
]


def allowed(source, target):
    if not target:  # the package's `__init__`: only commands call the public functions as users do
        return source[0] == "cli"
    if source[0] == target[0] or target in ANYWHERE:
        return True
    if source[0] in APART:
        return target[0] in APART[source[0]]
    if target[0] in ("codegen", "_C"):
        return source[:2] == ["backends", "ck"] or source[0] == "cli"
    if target[0] == "emulator":
        return source[0] == "cli"
    return RANK[target[0]] < RANK[source[0]]


def test_a_module_imports_only_from_its_own_layer_or_a_lower_one():
    assert len(EDGES) > 500
    assert [edge for edge in EDGES if not allowed(*edge)] == []


def test_no_import_closes_a_cycle():
    graph = {module: targets - {module} for module, targets in IMPORTS.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(FILES)


def test_no_back_end_imports_another():
    pairs = {
        (source[1], target[1])
        for source, target in EDGES
        if source[:1] == target[:1] == ["backends"] and len(source) > 1 and len(target) > 1
    }
    assert [(a, b) for a, b in pairs if a != b and a in BACKENDS and b in BACKENDS] == []


def test_only_the_kernel_table_leads_to_hopper_code():
    assert [edge for edge in EDGES if "sm90" in edge[1] and "sm90" not in edge[0]] == []
    gluon = [name for name, path in FILES.items() if "import gluon" in path.read_text()]
    assert gluon and all(".sm90." in name for name in gluon)
    rows = [row for rows in dispatch.KERNELS.values() for row in rows if ".sm90." in row.module]
    assert rows and all(row.loads_if for row in rows)


def test_a_call_on_the_cpu_loads_no_other_back_end():
    script = (
        "import sys, torch, sparge_rocm; q = torch.ones(1, 1, 300, 8);"
        "sparge_rocm.attn(q, q, q, topk=0.5);"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "sparge_rocm.backends.torch.block_fwd" in loaded
    assert not [x for x in loaded if re.match(r"sparge_rocm\.(_C|backends\.(ck|triton)\.)", x)]


@pytest.mark.parametrize("operation", dispatch.KERNELS)
def test_every_row_is_a_kernel_and_torch_comes_last(operation):
    rows = dispatch.KERNELS[operation]
    assert rows[-1].backend == "torch"
    for row in rows:
        module = importlib.import_module(f"sparge_rocm.backends.{row.module}")
        assert callable(module.unsupported) and callable(module.plan)


def test_private_parts_of_torch_and_triton_are_called_in_one_place_each():
    private = re.compile(r"(?<![\w.])(torch|triton|forward_ad)(\.\w+)*\._[A-Za-z]|\._pack_args")
    users = {name for name, path in FILES.items() if private.search(path.read_text())}
    # Gluon kernels run on one version of Triton, and the portable kernels are their fallback.
    assert {name for name in users if ".sm90." not in name} == {
        "sparge_rocm._core.torch_internals",
        "sparge_rocm.backends.triton.internals",
    }
