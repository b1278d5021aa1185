"""The keys of a step's journal, `round/kind/occurrence/name`: part of the stored format."""

ACTIVITY = "activity"
NOW = "now"
PATCH = "patch"
RAISED = "raised"  # an error that a graph's step has caught from `once`


def key_of(round: int, kind: str, occurrence: int, name: str) -> str:
    return f"{round}/{kind}/{occurrence}/{name}"


def parts_of(key: str) -> tuple[str, str]:
    """A key's kind and name."""
    _, kind, _, name = key.split("/", 3)
    return kind, name


def round_of(key: str) -> int:
    return int(key.partition("/")[0])


def occurrence_of(key: str) -> int:
    return int(key.split("/", 3)[2])


def label_of(activity: str, calls: int) -> str:
    """What a run's call of an activity is shown as, after so many `calls` of it."""
    return f"{activity}#{calls + 1}" if calls else activity


def calls_in(label: str) -> tuple[str, int]:
    """The activity of a label, and which of its calls that is, from 1."""
    activity, _, number = label.rpartition("#")
    return (activity, int(number)) if activity and number.isdecimal() else (label, 1)
