"""The keys of a step's journal, `round/kind/occurrence/name`: part of the stored format."""

ACTIVITY = "activity"
PATCH = "patch"
RAISED = "raised"  # an error that a graph's step has caught from `once`


def key_of(round: int, kind: str, occurrence: int, name: str) -> str:
    return f"{round}/{kind}/{occurrence}/{name}"


def parts_of(key: str) -> tuple[str, str]:
    """A key's kind and name."""
    _, kind, _, name = key.split("/", 3)
    return kind, name


def label_of(activity: str, calls: int) -> str:
    """What a run's call of an activity is shown as, after so many `calls` of it."""
    return f"{activity}#{calls + 1}" if calls else activity
