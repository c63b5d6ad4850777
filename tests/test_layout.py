"""What the import contracts in pyproject.toml can't check about the tree."""

import ast
import pkgutil
from collections import Counter
from pathlib import Path

import stepwatch


def test_no_package_hides_a_public_name():
    """Importing `stepwatch.x` sets the attribute `x`, even over a function of that name."""
    assert not {each.name for each in pkgutil.iter_modules(stepwatch.__path__)} & {
        *stepwatch.__all__
    }


def test_names_are_looked_up_the_fast_way():
    """A module's `__getattr__` slows every use of `stepwatch.span`."""
    assert "__getattr__" not in vars(stepwatch)


def test_a_class_name_means_one_thing():
    names = Counter(
        node.name
        for file in Path(stepwatch.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.ClassDef)
    )
    # Both are public, and stepwatch.lightning's has the name of the class that it stands in for.
    assert {name: count for name, count in names.items() if count > 1} == {"Profiler": 2}
