"""Kinds of contract that import-linter does not have."""

from graphlib import CycleError, TopologicalSorter

from importlinter import Contract, ContractCheck, fields, output


class _Chains(Contract):
    """A contract that is broken by chains of imports, each a list of modules."""

    def check(self, graph, verbose):
        chains = list(self.find(graph))
        return ContractCheck(kept=not chains, metadata={"chains": chains})

    def render_broken_contract(self, check):
        for chain in check.metadata["chains"]:
            output.print_error(" -> ".join(chain))


class NoCycles(_Chains):
    """No module imports itself through others.

    The built-in `acyclic_siblings` would miss a cycle through a package's own `__init__`.
    """

    def find(self, graph):
        importers = {name: graph.find_modules_that_directly_import(name) for name in graph.modules}
        try:
            TopologicalSorter(importers).prepare()
        except CycleError as error:
            yield error.args[1]


class AllowedImports(_Chains):
    """`package` reaches nothing but itself and `allowed`, directly or through other modules.

    The built-in `forbidden` would need a list of every module that can do I/O.
    """

    package = fields.StringField()
    allowed = fields.ListField(subfield=fields.StringField())

    def find(self, graph):
        prefixes = tuple(f"{name}." for name in (self.package, *self.allowed))
        for name in sorted(graph.find_upstream_modules(self.package, as_package=True)):
            if not f"{name}.".startswith(prefixes):
                yield graph.find_shortest_chain(self.package, name, as_packages=True)


class PublicApiOnly(_Chains):
    """Of the root package, each of `packages` imports only itself, the top and `also_public`.

    The built-in `forbidden` would need a list of every private package.
    """

    packages = fields.ListField(subfield=fields.StringField())
    also_public = fields.ListField(subfield=fields.StringField())

    def find(self, graph):
        for package in self.packages:
            root, own = package.partition(".")[0], {package, *graph.find_descendants(package)}
            for module in sorted(own):
                for imported in sorted(graph.find_modules_directly_imported_by(module) - own):
                    if imported.startswith(f"{root}.") and imported not in self.also_public:
                        yield module, imported
