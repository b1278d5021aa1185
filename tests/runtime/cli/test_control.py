"""Starting runs, and getting stuck ones going."""

import io
import json

import pytest

from tests.runtime.cli.flows import ALL, Parcel, echo, orders


@pytest.fixture
def reopen(host, open_system):
    """A host on the store, whether or not the first is still there."""

    def reopen():
        host.close()
        return open_system(*ALL)

    return reopen


def test_start_and_send_take_a_run_to_its_end(cli, hand_over, reopen):
    hand_over()
    run_id = cli("start", "orders", '{"total": 42}', "--account", "acme").out.strip()
    assert cli("send", run_id, "address", '"1 Main St"').code == 0
    run = reopen().run(run_id, account="acme")
    assert (run.result(), run.result("charge")) == (Parcel("1 Main St"), {"paid": {"total": 42}})


def test_start_is_safe_to_repeat_and_refuses_what_cannot_run(cli, host):
    for _ in range(2):
        assert cli("start", "echo", "1", "--id", "a", "--json").data == {"id": "a"}
    assert cli("start", "echo", "2", "--id", "a").is_error(4, "another input")
    assert cli("start", "ecko").is_error(3, "'ecko'")
    assert cli("start", "echo", "--id", "x" * 200).is_error(2, "the limit is 128")
    assert cli("start", "echo", "--delay", "nan").is_error(2, "delay")
    assert [run.id for run in host.runs()] == ["a"]


def test_start_passes_its_options_on(cli, host):
    cli("start", "echo", "--id", "a", "--delay", 3600, "--serial-key", "k", "--priority", -3)
    cli("start", "echo", "--id", "b", "--serial-key", "k", "--", "-5")
    assert (host.run("a").status, host.run("b").status) == ("queued", "queued")
    assert host.run("a").history()[0].details["priority"] == -3
    cli("cancel", "a")
    assert host.run("b").result() == -5


def test_send_points_out_a_name_that_nothing_waits_for(cli, host):
    (run := host.start(orders, id="o")).wait()
    for _ in range(2):
        slip = cli("send", "o", "adress", "1", "--id", "once")
        assert slip.code == 0 and "the run waits for 'address'" in slip.err
    assert [event.kind for event in run.history()].count("input_sent") == 1
    assert cli("send", "o", "adress", "1", "--step", "ship").is_error(4, "ship")
    assert cli("send", "o", "address", "--step", "ship").err == ""
    assert run.result() == Parcel(None)
    assert cli("send", "o", "address").is_error(4, "'o'")


def test_pause_resume_and_cancel(cli, host, hand_over):
    for run_id in "ab":
        host.start(orders, id=run_id).wait()
    hand_over()
    assert cli("pause", "a", "b").out == "a is paused\nb is paused\n"
    assert cli("resume", "a", "--json").data == {"id": "a", "status": "waiting"}
    for _ in range(2):
        assert cli("cancel", "b", "--reason", "twice", "--kill") == (0, "b is cancelled\n", "")
    assert cli("show", "b", "--json").data["reason"] == "twice"


@pytest.mark.parametrize("command", ["pause", "resume", "cancel"])
def test_a_run_that_refuses_does_not_hold_up_the_others(cli, host, command):
    host.start(echo, id="done").wait()
    host.start(orders, id="open").wait()
    assert cli(command, "done").is_error(4, "already ended, as completed")
    ended = cli(command, "missing", "open")
    assert ended.is_error(3, "no run 'missing'") and ended.out.startswith("open is ")


def test_retry_redoes_only_what_failed_unless_told_otherwise(cli, host, hand_over, reopen):
    host.start(orders, id="open").wait()
    (run := host.start(orders, id="o")).send("address", "nowhere")
    run.wait()
    hand_over()
    assert cli("retry", "open").is_error(4, "not closed")
    assert cli("retry", "o", "--from-step", "pack").is_error(2, "no step 'pack'")
    assert cli("retry", "o", "--id", "again").out == "again\n"
    rewound = cli("retry", "o", "--from-step", "charge", "--json").data["id"]
    system = reopen()
    for run_id, redone in [("again", []), (rewound, ["charge"])]:
        system.run(run_id).wait()
        history = system.run(run_id).history()
        assert [event.step for event in history if event.kind == "step_completed"] == redone


ORDER = {"name": "Zoë 🙂", "lines": [1, 2.5, None]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_is_read_as_any_editor_saves_it(cli, host, tmp_path, monkeypatch, encoding):
    text = json.dumps(ORDER, indent="\t", ensure_ascii=False) + "\n\n"
    (file := tmp_path / "order.json").write_text(text, encoding, newline="\r\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(file.read_bytes())))
    for source in (["--file", file], ["--file", "-"], [text]):
        assert host.run(cli("start", "echo", *source).out.strip()).result() == ORDER


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "line 1 column 1"),
        (b'{\n"a": 1,\n}', "order.json is not JSON: "),
        ('"Zoë"'.encode("cp1252"), "save it as UTF-8"),
        (b"[" * 200_000, "nested too deeply"),
        (b'{"total": NaN}', "NaN is not a finite number"),
        (b"[1e999]", "1e999 is not a finite number"),
    ],
    ids=["empty", "trailing comma", "cp1252", "too deep", "NaN", "overflow"],
)
def test_bad_json_is_refused_with_its_cause(cli, host, tmp_path, content, words):
    (file := tmp_path / "order.json").write_bytes(content)
    assert cli("start", "echo", "--file", file).is_error(2, words)
    assert not list(host.runs())


def test_deep_json_is_stored_or_refused_as_bad_input(cli, host):
    """Where parsing and pickling give up differs between versions of Python."""
    codes = [cli("start", "echo", "[" * n + "]" * n).code for n in (50, 700, 7000, 70_000)]
    assert codes == sorted(codes) and set(codes) == {0, 2}
    assert len(list(host.runs())) == codes.count(0)


def test_json_that_is_unquoted_missing_endless_or_given_twice_is_refused(cli, host, tmp_path):
    assert cli("start", "echo", "yes").is_error(2, "double quotes")
    assert cli("start", "echo", "False").is_error(2, "write true, false, null")
    assert cli("start", "echo", "--file", tmp_path / "none").is_error(2, "No such file")
    assert cli("start", "echo", "--file", "/dev/zero").is_error(2, "over the limit")
    assert cli("start", "echo", "1", "--file", __file__).is_error(2, "not both")
    assert not list(host.runs())
