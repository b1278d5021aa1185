"""The lines of a run's timeline: steps, calls of activities and a map's items."""

import time
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from perdure._client import display
from perdure._client.run import Run
from perdure._inspect.preview import preview
from perdure._ui.folding import RANK
from perdure._ui.run_copy import RunCopy, Subject, of_run
from perdure._ui.timeline import MOST_SPANS, Track, track_of
from perdure.actors.protocol.views import RunInfo, StepInfo, StepStatus
from perdure.actors.run import views
from perdure.actors.run.machine.node import FIRST_SETTLED, Node, Phase
from perdure.storage.schema.values import Value

EVENTS_PER_TRACK = 6 * MOST_SPANS
MOST_PARTS = 50_000  # a value with more is shown only on its event's page
OVER = ("completed", "failed", "skipped", "cancelled")


class Preview(NamedTuple):
    """`text` is None if there was no time to make it. `event` is the number of one that has it."""

    text: str | None
    event: int | None


@dataclass(slots=True)
class Row:
    step: StepInfo  # for an item, the item's own state
    item: int | None
    track: Track
    executions: int
    is_call: bool  # of an activity
    is_kept: bool  # an earlier run did its work
    is_by_hand: bool
    may_complete: bool
    input: Preview | None
    result: Preview | None
    undoing: str | None = None  # what its undo has made of its work


class Stuck(NamedTuple):
    """The items of a map that failed or wait for one cause. `first` is the first of them."""

    size: int
    item: int | None
    first: StepInfo


class Rows:
    """Reads rows from a run's copy. Large values are previewed only until `deadline`."""

    def __init__(
        self, run: Run[Any], copy: RunCopy, info: RunInfo, *, hosted: bool, deadline: float
    ) -> None:
        self._run, self._copy, self._info = run, copy, info
        self._hosted, self._deadline = hosted, deadline
        self._nodes = copy.state.nodes
        self.lacks_previews = False

    def subject_of(self, label: str) -> Subject:
        node = self._copy.node_of(label)
        return label if node is None else node

    def items(self, label: str) -> dict[str, list[int]]:
        """The nodes of a map's items by their status as shown, the most urgent first."""
        node = self._copy.node_of(label)
        items = {} if node is None else self._copy.items_of(node)
        found = {str(status): nodes for status, nodes in items.items()}
        if not self._hosted and (interrupted := found.pop(StepStatus.RUNNING, None)):
            found["interrupted"] = interrupted
        return dict(sorted(found.items(), key=lambda group: RANK[group[0]]))

    def find_item(self, label: str, item: int) -> int | None:
        node = self._copy.node_of(label)
        nodes = range(*(node is not None and self._nodes[node].items) or (0, 0))
        return next((index for index in nodes if self._nodes[index].item == item), None)

    def of_step(self, step: StepInfo, length: int = 0) -> Row:
        """An activity's result is always previewed; a step's only with a `length`."""
        if isinstance(subject := self.subject_of(step.name), int):
            return self._of_node(subject, step, length)
        track = self._track(subject, step)
        last = track.last if step.status == "completed" else None
        result = self._preview(last.value if last else None, length or 120, track.last_number)
        is_by_hand = last is not None and last.kind == "step_settled"
        is_kept = last is not None and not (track.executions or is_by_hand)
        is_open = step.status not in OVER and self._info.closed_at is None
        return Row(
            step, None, track, track.executions, True, is_kept, is_by_hand, is_open, None, result,
            display.undoing_of(self._info, step.name),
        )  # fmt: skip

    def of_item(self, index: int, length: int = 120) -> Row:
        return self._of_node(index, self._item_info(index), length)

    def values(self) -> dict[str, Preview | None]:
        """The run's input and its result."""
        lifecycle = self._copy.state.lifecycle
        decided = next(self._copy.newest_first(of_run("run_decided")), None)
        return {
            "Input": self._preview(lifecycle.start.input, 2000, 1),
            "Result": self._preview(
                lifecycle.verdict.result if lifecycle.verdict else None, 2000, decided
            ),
        }

    def stuck_items(self) -> dict[tuple[str, str, str], Stuck]:
        """By map, status and cause, the most urgent first.

        The cause is an error's type or an input's name, and is empty for a timer or a child.
        """
        groups = defaultdict[tuple[str, str, str], list[int]](list)
        maps = (s for s in (self._info.steps | self._info.cleanup).values() if s.items)
        for step in maps:
            by_status = self.items(step.name)
            for status in (StepStatus.FAILED, StepStatus.RETRYING, StepStatus.WAITING):
                for index in by_status.get(status, ()):
                    node = self._nodes[index]
                    if node.phase is Phase.WAITING or node.error is None:
                        key = "waiting", (node.wait and node.wait.input) or ""
                    else:
                        key = "blocked" if status == "waiting" else status, node.error.type
                    groups[step.name, *key].append(index)
        ordered = sorted(groups.items(), key=lambda each: (RANK.get(each[0][1], 0), -len(each[1])))
        return {
            key: Stuck(len(nodes), self._nodes[nodes[0]].item, self._item_info(nodes[0]))
            for key, nodes in ordered
        }

    def preview_of_event(self, number: int) -> Preview | None:
        return self._preview(self._copy.event(number).value, 200, number)

    def _item_info(self, index: int) -> StepInfo:
        step = views.step_info(self._copy.state, self._nodes[index])
        alone = replace(self._info, steps={step.name: step}, cleanup={})
        return display.as_shown(alone, hosted=self._hosted).steps[step.name]

    def _of_node(self, index: int, step: StepInfo, length: int) -> Row:
        node, track = self._nodes[index], self._track(index, step)
        is_by_hand = track.last is not None and track.last.kind == "step_settled"
        if node.role:
            may_complete = node.phase < FIRST_SETTLED or node.phase is Phase.FAILED
        else:
            is_reached = node.phase is not Phase.PENDING and self._info.started_at is not None
            may_complete = is_reached and node.phase < FIRST_SETTLED
        return Row(
            step,
            node.item,
            track,
            node.executions,
            is_call=False,
            is_kept=node.phase is Phase.COMPLETED and not node.role and track.last is None,
            is_by_hand=is_by_hand,
            may_complete=may_complete and node.items is None,
            input=self._preview(node.argument, length, None),
            result=self._preview(node.result, length, track.last_number),
            undoing=self._undoing(node, step),
        )

    def _undoing(self, node: Node, step: StepInfo) -> str | None:
        """An item has an undo of its own. Those are in the order of their items."""
        if node.item is None:
            return display.undoing_of(self._info, step.name)
        undo = None if node.role else self._copy.state.graph.undo_of(node.step)
        undos = range(*(undo and undo.items) or (0, 0))
        place = bisect_left(undos, node.item, key=lambda index: self._nodes[index].item or 0)
        if place == len(undos) or self._nodes[undos[place]].item != node.item:
            return None
        return display.undoing(self._item_info(undos[place]))

    def _track(self, subject: Subject, step: StepInfo) -> Track:
        numbers = list(islice(self._copy.newest_first(subject), EVENTS_PER_TRACK))
        history = [(number, self._copy.event(number)) for number in reversed(numbers)]
        ended_at = step.ended_at or self._info.ended_at
        return track_of(history, step, ended_at, is_whole=len(numbers) < EVENTS_PER_TRACK)

    def _preview(self, value: Value | None, length: int, event: int | None) -> Preview | None:
        if not length or value is None or (stored := self._run._stored(value)) is None:
            return None
        if isinstance(value, bytes):
            return Preview(stored.preview(length), event)
        if (value, length) not in self._copy.previews:
            if time.monotonic() > self._deadline:
                self.lacks_previews = True
                return Preview(None, event)
            self._copy.previews[value, length] = preview(stored._read(), length, MOST_PARTS)
        return Preview(self._copy.previews[value, length], event)
