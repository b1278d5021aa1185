"""What release 28c3fd9 pickled loads whole, and the steps that it left half-way finish."""

import json
import os
import pickle
import re

import pytest

import perdure
from perdure import RunFailed, Workflow
from perdure.testing import SimulatedSystem
from tests.compatibility import released_store as released
from tests.compatibility.released_store import EXECUTORS, PROTOCOLS, STOPS, describe, waits_for
from tests.support import DEADLINE, eventually

# As 28c3fd9 computes them for the stored run "keys", and for a retry of it.
KEYS = {
    "keys, called": "807278a39e65bff376c85a2609bcc30f",
    "keys, called again": "bdc1fa591b0f9a30a5cc372d7ddfdf1d",
    "keys, called by name": "c8a8b6a6cb7c094595fcffb8d12884fc",
    "keys, clean-up of each, item a, round 0": "40c60672c0f263780aa5bb763de82d03",
    "keys, clean-up of each, item b, round 0": "5cc9f5273ec73cea44ad253741b1ee96",
    "keys, clean-up of rounds, item None, round 0": "ddb9fa9dd69e029725499a6c517e1923",
    "keys, each, item a, round 0": "33a857c15cbe09d73048e59b82094aa3",
    "keys, each, item b, round 0": "a4ff5642d5f902bf1f6e7bb4ff48444a",
    "keys, parent, item None, round 0": "24868a43f82ae70369435d1db61e3d12",
    "keys, rounds, item None, round 0": "3cc1dc49aec42fa8cd90940ef8dfb0c9",
    "keys, rounds, item None, round 1": "7a9257e4ea8fe854695ae95dabf17b22",
    "keys, spawned": "e8889ea3661d045b9e670944e1620c61",
    "retry, called": "40798874d81be168dc289d8a6579fa3c",
    "retry, called again": "76ca5052c5c6b22eb3a41b39840dcb34",
    "retry, called by name": "dee6e932f33cd8d211b53be1b2be629f",
    "retry, clean-up of each, item a, round 0": "68c86873adcfbb2c91a017ff4d8c71b8",
    "retry, clean-up of each, item b, round 0": "8da93f476317b3d659a709072fcfadfd",
    "retry, clean-up of rounds, item None, round 0": "34e96a25538f03e25c15fd5c51e30ba7",
    "retry, each, item a, round 0": "3f7e513e61ac3c2b57dbd8de59b5a6f7",
    "retry, each, item b, round 0": "7c9b8ea260ee6cd81ef6bf310b95df08",
    "retry, parent, item None, round 0": "92726506e975c759be4499bbebe115c3",
    "retry, rounds, item None, round 0": "b75eb6770c8be82c5ac96c9fbfc0edb9",
    "retry, rounds, item None, round 1": "11219e813c6174c3f4b8b493af89b3b2",
    "retry, spawned": "fdd4b64a12c90eddcca1b85ba2e53397",
}


def assert_whole(found, written, path="values"):
    """`found` has all that was `written`. A class may have gained fields or bases since."""
    if isinstance(written, dict):
        assert isinstance(found, dict) and found.keys() >= written.keys(), path
        for key, part in written.items():
            assert_whole(found[key], part, f"{path}.{key}")
    elif isinstance(written, list):
        assert len(found) == len(written), path
        for position, part in enumerate(written):
            assert_whole(found[position], part, f"{path}[{position}]")
    else:
        assert found == written, path


@pytest.fixture
def directory(directory):
    return released.unpack(directory)


@pytest.fixture
def stored(directory):
    with perdure.connect(directory) as client:
        yield client


@pytest.fixture
def values(stored):
    return stored.run("threads").result("produce")


def written(client):
    return json.loads(client.kv.get("description"))


def test_the_store_holds_no_path_of_the_machine_that_wrote_it(directory):
    content = (directory / "data.mdb").read_bytes()
    assert set(re.findall(rb'File \\?"(.*?)\\?"', content)) == {b"steps.py"}
    assert re.findall(rb"/(?:tmp|home|usr|opt|work|root|Users)/", content) == []


def test_a_caller_reads_results_inputs_and_emitted_values(stored):
    run = stored.run("threads")
    output = next(run.stream())
    for values in (run.result("produce"), run.resume_input("hold"), output.value):
        assert_whole(describe(values), written(stored))


def test_every_value_in_a_history_loads(stored):
    events = [event for event in stored.run("threads").history() if event.value is not None]
    kinds = {"run_started", "input_sent", "entry_recorded", "step_completed", "step_continued"}
    assert {event.kind for event in events} == kinds
    for event in events:
        assert_whole(describe(event.value.load()), written(stored))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_pickle_that_a_user_made_loads_with_plain_pickle(stored, protocol):
    assert_whole(describe(pickle.loads(stored.kv.get(f"pickle/{protocol}"))), written(stored))


def test_a_users_pickle_loads_in_a_process_that_has_imported_nothing(stored, hosts, tmp_path):
    (tmp_path / "values.pickle").write_bytes(stored.kv.get("pickle/5"))
    output = hosts.run("""
        import json, pathlib, pickle

        values = pickle.loads(pathlib.Path("values.pickle").read_bytes())
        from tests.compatibility.released_store import describe

        print(json.dumps(describe(values)))
    """)
    assert_whole(json.loads(output), written(stored))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_step_reads_its_input_results_state_memos_and_sent_inputs(open_system, executor):
    system = open_system(released.holding(executor))
    run = system.run(executor)
    run.send("go")
    pid, found = run.result(timeout=DEADLINE)
    assert (pid == os.getpid()) == (executor == "threads")
    assert len(found) == 7
    for place, description in found.items():
        assert_whole(description, written(system), place)


def test_a_checkpoint_starts_a_run_in_another_store(stored):
    workflow = Workflow("holds on threads")
    workflow.step(lambda ctx: "run again", name="produce")
    workflow.step(lambda ctx: (ctx.input, ctx.result("produce")), name="hold", after="produce")
    with SimulatedSystem() as system:
        run = system.start(workflow, checkpoint=stored.kv.get("checkpoint").decode())
        for values in run.result():
            assert_whole(describe(values), written(stored))


def test_loaded_values_can_be_pickled_again(stored, values):
    assert_whole(describe(pickle.loads(pickle.dumps(values))), written(stored))


def test_private_classes_load_as_those_that_the_same_calls_give_today(values):
    def classes(objects):
        return {way: type(thing) for way, thing in objects.items()}

    assert classes(values["private errors"]) == classes(released.private_errors())
    with SimulatedSystem() as system:
        assert values["private classes"] == classes(released.handles(system))


def test_loaded_methods_are_todays(values):
    step, prometheus, bound = values["methods"]
    assert (step, prometheus) == (Workflow.step, perdure.Stats.prometheus)
    assert 'perdure_runs{status="failed"} 1\n' in bound()


@pytest.mark.parametrize("which", [0, 1], ids=["never started", "started before"])
def test_a_loaded_workflow_runs_and_takes_another_step(values, which):
    workflow = values["workflows"][which]
    with SimulatedSystem() as system:
        assert system.start(workflow).result() == 12
        workflow.step(lambda ctx: -ctx.result("total"), name="negate", after="total")
        assert system.start(workflow).result() == -12


def test_loaded_executors_and_policies_run_a_step(values, open_system, tmp_path):
    executors = dict(zip(("one", "other"), values["executors"], strict=True))
    policies = {type(value): value for value in values["instances"]}
    options = {"retry": policies[perdure.Retry], "queue": policies[perdure.Queue]}
    system = open_system(path=tmp_path / "new", executors=executors)
    for name in executors:
        workflow = released.single(name, released.numbers, executor=name, **options)
        assert system.start(workflow).result(timeout=DEADLINE) == [1, 2, 3]


def test_a_preview_names_each_class_and_shows_its_contents(stored):
    preview = stored.run("threads").history()[0].value.preview(100_000)
    for shown in (
        "'Retry': Retry, ",
        "'connect': connect, ",
        "RunNotFound('a message')",
        "ErrorInfo('ValueError', 'declined', 'a traceback')",
        "RunInfo('failed', 'fails', None, RunStatus('failed'), ",
        "Progress(1, 2, 'halfway')",
        "Queue(name='mail', concurrency=2, rate=10, per=60)",
        "Skip(reason='not needed')",
    ):
        assert shown in preview


def release(system, run_id):
    """Sends "go" to the run, or to the child that it waits for. Gives that child's id."""
    [step] = system.run(run_id).info().steps.values()
    if not run_id.endswith("sleep"):
        system.run(step.child or run_id).send("go", "went")
    return step.child


@pytest.mark.parametrize("stop", STOPS)
def test_a_step_goes_on_from_where_its_journal_stopped(open_system, stop):
    calls = []
    system = open_system(*released.journals("new", calls))
    awaited = release(system, stop)
    seen = system.run(stop).result(timeout=DEADLINE)

    children = seen.pop("children")
    assert seen.pop("key") == seen.pop("old key")
    assert seen == {
        "first": "old",
        "caught": "new",  # an error is not recorded, so that function is called again
        "inputs": [1, 2],
        "timed out": True,
        "refused": "old" if stop.endswith("call") else "new",
        "last": "new",
    }
    assert [name for run_id, name in calls if run_id == stop and name != "flaky"] == ["z"]
    finished = {"call": 1, "named call": 2}.get(stop, 0)
    assert [child[:2] for child in children] == [
        (number, "old" if number < finished else "new") for number in range(3)
    ]
    assert [child[2] for child in children if child[3] == "went"] == ([awaited] if awaited else [])
    assert sum(event.kind == "input_received" for event in system.run(stop).history()) == (
        3 if stop in ("memo", "wait", "timed wait") else 2
    )


def test_an_async_step_goes_on_with_the_calls_that_it_had_gathered(open_system):
    system = open_system(*released.journals("new", []))
    awaited = release(system, "gathers")
    seen = system.run("gathers").result(timeout=DEADLINE)
    first, second, third = seen["children"]
    assert seen["key"] == seen["old key"]
    assert (first[:2], second, third[:2]) == ((0, "old"), (1, "new", awaited, "went"), (2, "old"))


def test_idempotency_keys_and_child_ids_are_those_that_the_release_computed(open_system):
    seen = {}
    system = open_system(*released.keys(seen))

    def finish(run):
        eventually(lambda: waits_for(run, "go"))
        run.send("go")
        with pytest.raises(RunFailed, match="so that it is undone"):
            run.result(timeout=DEADLINE)

    finish(system.run("keys"))
    finish(system.run("keys").retry("ask", id="retry"))
    assert seen == KEYS
