"""Imports point one way, both in the package and among its tests."""

import ast
from pathlib import Path

import paramd

PACKAGE = Path(paramd.__file__).parent
TESTS = Path(__file__).parent

# From the bottom up. A part imports only those of earlier rows.
LAYERS = [
    ["_native", "_kernels"],
    ["_upstream", "optim"],
    ["_tensors"],
    ["_compile", "_pretrained", "ops"],
    ["_fuse"],
    ["_model"],
    ["_step"],
    ["_io"],
    ["_job"],
    ["_attach", "_cluster"],
    ["deepspeed", "__init__"],
    ["_frameworks", "vllm"],
    ["_engine"],
    ["accelerate"],
    ["transformers", "lightning"],
    ["_patches"],
    ["_run"],
]
HEIGHTS = {part: height for height, parts in enumerate(LAYERS) for part in parts}


def imports_of(file):
    """Includes those inside functions, and those that only the type checker sees."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_part_imports_only_lower_layers():
    upward = []
    for file in sorted(PACKAGE.rglob("*.py")):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert part in HEIGHTS, f"give {part} a layer"
        for name in imports_of(file):
            package, _, rest = name.partition(".")
            other = rest.partition(".")[0]
            other = other if other in HEIGHTS else "__init__"
            if package == "paramd" and other != part and HEIGHTS[other] >= HEIGHTS[part]:
                upward.append(f"{file.relative_to(PACKAGE)} imports {name}")
    assert upward == []


def test_no_test_or_helper_imports_a_test():
    tests = {file.stem for file in TESTS.rglob("test_*.py")} | {"conftest"}
    imported = [
        f"{file.relative_to(TESTS)} imports {name}"
        for file in sorted(TESTS.rglob("*.py"))
        for name in imports_of(file)
        if tests.intersection(name.split(".")[:-1] or [name])
    ]
    assert imported == []
