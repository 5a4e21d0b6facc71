"""What `lint-imports` cannot see: a circle that goes through a package's own `__init__`."""

import grimp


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
