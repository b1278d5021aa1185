"""Seeded graphs, under crashes, pauses and restarts, against a model of the rules."""

import collections
import random

import pytest

from perdure import Continue, Fail, Retry, Skip
from perdure.testing import crash_actor
from tests.end_to_end.core.tools import Quick, result, settled, statuses

ODDS = {"return": 10, "flaky": 2, "loop": 2, "wait": 2, "skip": 2, "raise": 0.5, "fail": 0.5}


def random_graph(chance):
    """Each step's parents and behaviour. Parents come first."""
    graph = {}
    for number in range(chance.randint(1, 25)):
        parents = chance.sample(list(graph), min(len(graph), chance.randint(0, 3)))
        graph[f"s{number}"] = parents, chance.choices(list(ODDS), list(ODDS.values()))[0]
    return graph


def model(graph):
    """The steps' statuses and results, and the steps whose effects commit."""
    expected, results, doomed, writers = {}, {}, set(), set()
    for name, (parents, behaviour) in graph.items():
        reached, fails = doomed.isdisjoint(parents), behaviour in ("raise", "fail")
        if reached and behaviour != "raise":
            writers.add(name)
        if fails or not reached:
            doomed.add(name)
            expected[name] = "failed" if reached else "skipped"
        elif behaviour == "skip":
            expected[name] = "skipped"
        else:
            expected[name] = "completed"
            results[name] = 1 + sum(results.get(parent, 0) for parent in parents)
    return expected, results, writers


def workflow(graph, chance):
    def act(ctx):
        parents, behaviour = graph[ctx.step]
        if behaviour == "loop" and ctx.round < 2:
            return Continue()
        ctx.effects.put("writers", (ctx.kv.get("writers") or b"") + f"{ctx.step} ".encode())
        if behaviour == "wait":
            assert ctx.wait(ctx.step) == ctx.step
        if behaviour == "raise" or (behaviour == "flaky" and ctx.attempt == 1):
            raise RuntimeError(behaviour)
        total = 1 + sum(ctx.result(parent, default=0) for parent in parents)
        return {"skip": Skip(), "fail": Fail()}.get(behaviour, total)

    wf = Quick(max_concurrent=chance.choice([None, 1, 3]))
    for name in chance.sample(list(graph), len(graph)):
        wf.step(act, name=name, after=graph[name][0], retry=Retry(attempts=2, delay=0))
    return wf


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_ends_as_the_rules_say_whatever_disturbs_it(open_system, seed):
    chance = random.Random(seed)
    graph = random_graph(chance)
    wf = workflow(graph, chance)
    wf.step(lambda ctx: ctx.wait("end"), name="end")
    system = open_system(wf)
    run = system.start(wf, id="r")
    inputs = [name for name, (_, behaviour) in graph.items() if behaviour == "wait"]
    actions = [*inputs, *chance.choices(["run/r", "fences", "pause", "reopen"], k=6)]
    for action in chance.sample(actions, len(actions)):
        if action in graph:
            run.send(action, action)
        elif action == "pause":
            run.pause()
            run.resume()
        elif action == "reopen":
            system.close(0)
            system = open_system(wf)
            run = system.run("r")
        else:
            crash_actor(system, action)
    run.send("end")

    expected, results, writers = model(graph)
    assert settled(run).status == ("failed" if "failed" in expected.values() else "completed")
    assert statuses(run) == expected | {"end": "completed"}
    assert {name: result(run, name) for name in results} == results
    assert sorted((system.kv.get("writers") or b"").decode().split()) == sorted(writers)
    endings = ("step_completed", "step_failed", "step_skipped", "run_decided")
    counts = collections.Counter(event.step for event in run.history() if event.kind in endings)
    assert set(counts.values()) == {1}
