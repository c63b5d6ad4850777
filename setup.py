"""The C modules. They are optional: without a compiler, the Python twin takes over."""

import sys
from glob import glob

from setuptools import Extension, setup

SOURCES = "src/stepwatch/record/native"


def extension(name: str, libraries: list[str]) -> Extension:
    return Extension(
        f"stepwatch.record.native._{name}",
        [f"{SOURCES}/{name}.c"],
        depends=sorted(glob(f"{SOURCES}/*.h")),
        define_macros=[("Py_LIMITED_API", "0x030A0000")],
        libraries=libraries,
        extra_compile_args=["-fno-plt"] if sys.platform == "linux" else [],
        py_limited_api=True,
        optional=True,
    )


modules = [extension("core", [])]
if sys.platform == "linux":
    modules += [
        extension("signals", ["dl", "pthread", "rt"]),
        extension("stacks", ["dl", "pthread"]),
    ]

setup(ext_modules=modules, options={"bdist_wheel": {"py_limited_api": "cp310"}})
