"""scikit-build-core makes wheels. An editable install only points at python/, as setuptools' does.

`make build` puts the extensions there, so pip need not run CMake, and PYTHONPATH still comes first.
"""

from scikit_build_core.build import (
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)
from setuptools.build_meta import build_editable

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]
