"""The C modules. They are optional: without a compiler, the Python twin takes over."""

import sys

from setuptools import Extension, setup


def extension(name: str, libraries: list[str]) -> Extension:
    return Extension(
        f"stepwatch.record.{name}",
        [f"src/stepwatch/record/{name}.c"],
        define_macros=[("Py_LIMITED_API", "0x030A0000")],
        libraries=libraries,
        py_limited_api=True,
        optional=True,
    )


modules = [extension("_core", [])]
if sys.platform == "linux":
    modules.append(extension("_signals", ["rt"]))

setup(ext_modules=modules, options={"bdist_wheel": {"py_limited_api": "cp310"}})
