"""A contract for import-linter. Its own do not see a package and its subpackage import each other."""

from importlinter import Contract, ContractCheck, output


class NoMutualImports(Contract):
    def check(self, graph, verbose):
        def package_of(module):
            return module if graph.find_children(module) else module.rpartition(".")[0]

        # The top package holds the errors, and names the public functions.
        modules = {module for module in graph.find_descendants("safeckpt") if package_of(module) != "safeckpt"}
        imports = {
            (package_of(module), package_of(other)): f"{module} -> {other}"
            for module in modules
            for other in graph.find_modules_directly_imported_by(module) & modules
        }
        mutual = sorted(example for (a, b), example in imports.items() if a != b and (b, a) in imports)
        return ContractCheck(kept=not mutual, metadata={"imports": mutual})

    def render_broken_contract(self, check):
        for example in check.metadata["imports"]:
            output.print_error(example)
