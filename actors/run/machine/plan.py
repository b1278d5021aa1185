"""A graph with the look-ups that running it needs, shared by all of its runs."""

from collections import deque

from perdure.storage.schema.graph import Graph


class Plan:
    """A stored graph, with the indexes that its runs share."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.steps = graph.steps
        self.position = {step.name: position for position, step in enumerate(graph.steps)}
        self.roots = [position for position, step in enumerate(graph.steps) if not step.after]
        self.parent_counts = [len(step.after) for step in graph.steps]
        self.has_undo = any(step.undoable for step in graph.steps)
        self.children: list[list[int]] = [[] for _ in graph.steps]
        for position, step in enumerate(graph.steps):
            for parent in step.after:
                self.children[parent].append(position)
        self._known_below: dict[int, set[int]] = {}
        self._search: tuple[int, set[int], deque[int]] | None = None

    def with_descendants(self, positions: set[int]) -> set[int]:
        found, stack = set(positions), list(positions)
        while stack:
            for child in self.children[stack.pop()]:
                if child not in found:
                    found.add(child)
                    stack.append(child)
        return found

    def is_ancestor(self, ancestor: int, step: int) -> bool:
        """Searches upwards. Two memos keep a long chain linear, whichever way it asks.

        Many steps asking for one ancestor stop at a step that asked before; one step asking for
        many ancestors carries on with its last search.
        """
        if self._search is None or self._search[0] != step:
            parents = self.steps[step].after
            self._search = step, set(parents), deque(parents)
        _, seen, frontier = self._search
        below = self._known_below.setdefault(ancestor, set())
        while ancestor not in seen and step not in below:
            if not frontier:
                return False
            if frontier[0] in below:
                break
            unseen = [
                parent for parent in self.steps[frontier.popleft()].after if parent not in seen
            ]
            seen.update(unseen)
            frontier.extend(unseen)
        below.add(step)
        return True

    @property
    def is_function(self) -> bool:
        """Whether it has the shape of a decorated function: one step, named as its workflow."""
        return list(self.position) == [self.graph.workflow]
