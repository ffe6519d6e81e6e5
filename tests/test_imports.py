"""No files import each other in a circle. The contracts in pyproject.toml order only the packages."""

from graphlib import TopologicalSorter

import grimp

# The linter takes an import of the compiled kernels for one of the root package.
NOT_IMPORTS = {("paceline.backends.cpu.backend", "paceline")}


def test_no_files_import_each_other_in_a_circle_even_for_types():
    graph = grimp.build_graph("paceline", exclude_type_checking_imports=False, cache_dir=None)
    imports = {
        module: {
            other for other in graph.find_modules_directly_imported_by(module) if (module, other) not in NOT_IMPORTS
        }
        for module in graph.modules
    }
    assert "paceline.llm" in imports["paceline"], "imports under TYPE_CHECKING must count"
    TopologicalSorter(imports).prepare()  # raises CycleError, which lists the circle
