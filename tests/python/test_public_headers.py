"""`make test-packages` compiles against the installed headers. This is its quick part."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_installed_headers_include_only_installed_ones():
    rules = (ROOT / "cmake" / "Install.cmake").read_text()
    lists = re.findall(r"^paramd_install_headers\((\S+) ([^)]*)\)", rules, re.MULTILINE)
    installed = {f"{folder}/{name}.h" for folder, names in lists for name in names.split()}
    text = "".join((ROOT / header).read_text() for header in installed)
    included = {name for name in re.findall(r'#include "(.*)"', text) if (ROOT / name).exists()}
    assert included
    assert included - installed == set()
