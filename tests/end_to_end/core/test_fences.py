"""The fences that a host uses for work that it hands out itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import CompletionRejected
from perdure.testing import crash_actor
from tests.end_to_end.core.tools import hold, result, single


def objection(system, token, key=("w", "a")):
    try:
        return system.fences.accept(*key, token)
    except CompletionRejected as rejected:
        return rejected.reason


def test_only_the_newest_token_is_accepted_and_only_once(system):
    old, new = system.fences.issue("w", "a"), system.fences.issue("w", "a")
    assert objection(system, None) == "missing_token"
    assert objection(system, old) == "stale_generation"
    assert objection(system, new) is None
    assert objection(system, new) == "no_current_generation"


def test_of_callers_that_race_with_one_token_one_is_accepted(system):
    token = system.fences.issue("w", "a")
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(objection, [system] * 16, [token] * 16)).count(None) == 1


def test_each_workflow_and_activity_has_its_own_fence(system):
    keys = [("w", "a"), ("w", "b"), ("x", "a"), ("w/a", "b"), ("w", "a/b")]
    tokens = [system.fences.issue(*key) for key in keys]
    assert [objection(system, *pair) for pair in zip(tokens, keys, strict=True)] == [None] * 5


def test_revoke_leaves_a_newer_token_alone(system):
    old, new = system.fences.issue("w", "a"), system.fences.issue("w", "a")
    system.fences.revoke("w", "a", old)
    assert objection(system, new) is None


def test_a_revoked_token_is_not_accepted(system):
    token = system.fences.issue("w", "a")
    system.fences.revoke("w", "a", token)
    assert objection(system, token) == "no_current_generation"
    token = system.fences.issue("w", "a")
    for _ in range(2):
        system.fences.revoke_current("w", "a")
    assert objection(system, token) == "no_current_generation"


def test_fences_start_empty_after_any_restart_and_tokens_never_repeat(open_system):
    tokens = []
    for _ in range(3):
        with open_system() as system:
            assert {objection(system, token) for token in tokens} <= {"no_current_generation"}
            tokens.append(system.fences.issue("w", "a"))
            crash_actor(system, "fences")
            assert objection(system, tokens[-1]) == "no_current_generation"
            tokens.append(system.fences.issue("w", "a"))
    assert len(set(tokens)) == 6


def test_the_hosts_keys_are_apart_from_those_of_steps(system, signals):
    run = system.start(single(lambda ctx: hold(ctx, signals)), id="r")
    signals.wait("began")
    for workflow_id in ("r", "flow"):
        system.fences.issue(workflow_id, "only")
        system.fences.revoke_current(workflow_id, "only")
    signals.set("go")
    result(run)
    assert signals.count("began") == 1


def test_a_bad_argument_leaves_the_current_token_alone(system):
    fences, token = system.fences, system.fences.issue("w", "a")
    for call, *arguments in [
        (fences.revoke, "w", "a", None),
        (fences.accept, "w", "a", str(token)),
        (fences.issue, "w", None),
        (fences.revoke_current, "", "a"),
    ]:
        with pytest.raises((TypeError, ValueError)):
            call(*arguments)
    assert objection(system, token) is None
