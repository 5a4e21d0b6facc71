"""Rules of the layout that `lint-imports` cannot check."""

import re
from collections import defaultdict
from pathlib import Path

import grimp

import backfold


def test_no_module_imports_its_package_in_a_circle():
    graph = grimp.build_graph("backfold", cache_dir=None)
    circles = [
        (package, *graph.find_shortest_chain(imported, package))
        for package in graph.modules
        if graph.find_children(package)
        for imported in graph.find_modules_directly_imported_by(package)
        if graph.chain_exists(imported, package)
    ]
    assert circles == []


def test_no_two_modules_define_a_class_of_one_name():
    homes = defaultdict(set)
    for path in Path(backfold.__file__).parent.rglob("*.py"):
        for name in re.findall(r"(?m)^class (\w+)", path.read_text("utf-8")):
            homes[name].add(path)
    # The manual shows this name for two frameworks.
    assert [name for name, paths in homes.items() if len(paths) > 1] == ["BackfoldMiddleware"]
