"""The shape of the import graph, which counts imports inside functions and for annotations too."""

import graphlib


def test_there_is_no_import_cycle():
    import grimp  # here, so that a run of the GPU tests alone needs no linters

    graph = grimp.build_graph("hotloop", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 300
