from perdure.actors.protocol.journal_keys import parts_of
from perdure.actors.run.machine.partial_work import PastRecorder, of_node, on_inherit, with_values
from perdure.actors.run.machine.state import RunState
from perdure.storage.schema import events as e
from tests.actors.run.machine.tools import COMPLETED, ERROR, ONE, fold, folded, start
from tests.actors.tables import assert_has, table

SALT = 77
KINDS = {"child": "call", "now": "now", "memo": "once", "patch": "patch", "wait": "wait"}


def key(name):
    """A call is written as its name, and in a later round as `1/name`. Most are activities."""
    round, _, name = name.rpartition("/")
    return f"{round or 0}/{KINDS.get(name, 'activity')}/0/{name}"


def log_of(story, *, replayed):
    """`a` completes, `a!` fails, `a?` only begins, `a~` is cancelled, and `|` ends a round."""
    for word in story.split():
        if word == "|":
            yield e.StepContinued(1, 0, b"state", None)
            continue
        name, site = word.rstrip("!?~"), e.Site(replayed, inputs=("go",) * word.startswith("wait"))
        ending = {
            "!": e.Entry(site=site) if site.inputs else e.Entry(site=site, error=ERROR),
            "?": e.Entry(site=site, open=True),
            "~": e.Entry(site=site, open=True, cancelled=True),
        }
        if word == "wait":
            yield e.EntryChanged(1, 0, key(name), ending["?"])
            yield from (e.InputSent(1, "go", b"input"), e.InputReceived(1, 0, key(name), "go"))
        elif word == "child":
            yield e.EntryRecorded(1, 0, key(name), e.Entry(None, "id", COMPLETED, site))
        else:
            entry = ending.get(word[-1], e.Entry(name.encode(), site=site))
            yield e.EntryRecorded(1, 0, key(name), entry)


def past_of(first, log):
    state, recorder = RunState.begin(ONE, first), PastRecorder()
    for event in log:
        state.apply(event)
        recorder.note(state, event)
    return recorder.past(state)


def work_of(story, failed_by=None, undone="", *, replayed=True, before=None):
    first = start(inherited=before and {0: e.Inherited(partial={e.NO_ITEM: before})})
    log = [*(on_inherit(0, before, 1) if before else ()), *log_of(story, replayed=replayed)]
    log.append(e.StepFailed(1, 0, ERROR, call=failed_by and key(failed_by)))
    return of_node(past_of(first, log), 0, [*map(key, undone.split())], SALT)


def fates(work):
    """By name: replayed; kept if it is called; or made again under the same or a new key."""
    found = {parts_of(each)[1]: "replayed" for each in work.journal}
    for each, call in work.earlier.items():
        is_kept = call.answer is not None or call.child is not None
        found[parts_of(each)[1]] = "kept" if is_kept else "new" if call.site.salt else "same"
    return " ".join(f"{name}:{fate}" for name, fate in sorted(found.items()))


# fmt: off
FUNCTIONS = {
    "answers up to the call that failed it": ("a b!", "b", "", "a:replayed b:same"),
    "an error that it handled is one": ("a! b c!", "c", "", "a:replayed b:replayed c:same"),
    "work after that call stands": ("a! b c!", "a", "", "a:same b:kept c:same"),
    "with no call named, the last errors failed it": (
        "a! b c! d!", None, "", "a:replayed b:replayed c:same d:same"),
    "a timeout is such an error": ("a wait!", None, "", "a:replayed"),
    "an undone call is new, with those that completed after it": (
        "a b c d!", "d", "b", "a:replayed b:new c:new d:same"),
    "but not one that completed while it was open": ("a? b a", None, "a", "a:new b:kept"),
    "an open call keeps its key": ("a? b", None, "", "a:same b:replayed"),
    "the loser of a race stays cancelled": (
        "a? b a~ c", None, "", "a:replayed b:replayed c:replayed"),
    "a call that its end cut short does not": ("a b? b~", None, "", "a:replayed b:same"),
    "memos and children are work": ("a! memo child", "a", "", "a:same child:kept memo:kept"),
    "a time is kept for the work after it": ("a! now b", "a", "", "a:same b:kept now:kept"),
    "and only for that": ("a! b now", "a", "", "a:same b:kept"),
    "finished rounds are left behind": ("a | 1/b 1/c!", "1/c", "", "b:replayed c:same"),
    "unless a call was undone there": (
        "a b | 1/c 1/d!", "1/d", "b", "a:replayed b:new c:new d:same"),
}

STEPS = {
    "a step need repeat no call": ("a child b!", "b", "", "a:kept b:same child:kept"),
    "not even one whose error it handled": ("a! b", None, "", "a:same b:kept"),
    "its memos, times and inputs are dropped": ("memo now wait a", None, "", "a:kept"),
    "its patches are not": ("patch a", None, "", "a:kept patch:replayed"),
    "an undo leaves its children be": ("a b child", None, "a", "a:new b:new child:kept"),
}

SECOND_RETRIES = {
    "calls that the first did not reach stay as they were": (
        "", None, "a:replayed b:new c:new d:same"),
    "those that it made again go by what became of them": (
        "b c!", "c", "a:replayed b:replayed c:same d:same"),
    "those of a round that it finished are dropped": ("b c d | 1/e!", "1/e", "e:same"),
}

PLACES = {
    "a function goes on in its last round": ("a | 1/b", "", {"round": 1, "state": b"state"}),
    "or goes back to an undone call's": ("a | 1/b", "a", {"round": 0, "state": None}),
    "input from before the cut is an answer": ("wait a", "a", {"inputs": []}),
    "later input is delivered again": ("a wait", "a", {"inputs": [("go", b"input")]}),
}
# fmt: on


@table(FUNCTIONS)
def test_what_a_function_keeps(story, failed_by, undone, expected):
    assert fates(work_of(story, failed_by, undone)) == expected


@table(STEPS)
def test_what_a_step_keeps(story, failed_by, undone, expected):
    work = work_of(story, failed_by, undone, replayed=False)
    assert fates(work) == expected and not work.inputs


@table(SECOND_RETRIES)
def test_a_retry_of_a_retry(story, failed_by, expected):
    assert fates(work_of(story, failed_by, before=work_of("a b c d!", "d", "b"))) == expected


@table(PLACES)
def test_where_it_goes_on(story, undone, expected):
    assert_has(work_of(story, None, undone), expected)


def test_input_that_a_retry_never_took_is_passed_on_without_its_own_unread_input():
    first = start(inherited={0: e.Inherited(partial={e.NO_ITEM: work_of("a wait", None, "a")})})
    log = [e.InputSent(1, "go", b"unread"), *log_of("a!", replayed=True)]
    assert of_node(past_of(first, log), 0, [], SALT).inputs == [("go", b"input")]


def test_inherited_calls_begin_and_end_in_their_old_order():
    state = fold(ONE)
    folded(state, on_inherit(0, work_of("a? b? c b a"), 1))
    journal = state.nodes[0].journal
    assert [*journal] == [*map(key, "cba")] and journal[key("b")].value == b"b"
    assert sorted(journal, key=lambda each: journal[each].born) == [*map(key, "abc")]


def test_every_value_is_converted():
    work = with_values(work_of("| 1/a 1/b! 1/c", "1/b"), bytes.upper)
    assert (work.state, work.journal[key("1/a")].value) == (b"STATE", b"1/A")
    assert work.earlier[key("1/c")].answer.value == b"1/C"
    work = with_values(work_of("child a wait", None, "a"), bytes.upper)
    assert work.journal[key("child")].verdict.result == b"RESULT"
    assert work.inputs == [("go", b"INPUT")]
