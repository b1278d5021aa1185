"""What holds for every command: finding the store, errors, signals, and users' text."""

import re
import signal
import sys

import click
import pytest

from perdure._cli.exits import Exit
from perdure._cli.main import perdure
from tests.runtime.cli.flows import echo, failing, orders, writer
from tests.support import ROOT


def commands(group=perdure, words=()):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, (*words, name))
        else:
            yield (*words, name), command


def test_no_command_but_serve_creates_a_mistyped_directory(cli, directory):
    for words, command in commands():
        if words != ("serve",):
            required = ["x" for parameter in command.params if parameter.required]
            assert cli(*words, *required).is_error(3, f"no store in {directory}; check PERDURE_DIR")
    assert not directory.exists()
    directory.mkdir()
    assert cli("ls", "--dir", directory).is_error(3, "check --dir")
    assert cli("ls", "--dir", __file__).is_error(3, "no store")
    assert not list(directory.iterdir())


def test_the_directory_is_named_anywhere_and_beats_the_variable(cli, host, directory, monkeypatch):
    host.start(writer, {"key": "value"}).result()
    monkeypatch.setenv("PERDURE_DIR", "elsewhere")
    monkeypatch.setenv("HOME", str(directory.parent))
    for place in range(4):
        words = ["kv", "get", "key"]
        words[place:place] = [f"--dir=~/{directory.name}", "--json"]
        assert cli(*words).data["value"] == "value"
    assert cli("ls", "--dir", "").is_error(2, "--dir")
    monkeypatch.delenv("PERDURE_DIR")
    assert cli("ls").is_error(2, "PERDURE_DIR")


def test_a_slip_gets_one_line_and_no_arguments_get_help(cli, host):
    assert cli("lss").is_error(2, "No such command")
    assert cli("ls", "--status", "stuck").is_error(2, "`perdure ls --help`")
    assert cli("show").is_error(2, "RUN")
    assert cli("show", "nope").is_error(3, "no run 'nope'")
    assert cli("show", "\udcff").is_error(2, "UTF-8")
    assert cli().code == 2 and "Commands:" in cli().err
    assert cli("kv", "get", "-h").out.startswith("Usage: perdure kv get")
    assert re.fullmatch(r"perdure \d\S+\n", cli("--version").out)


def test_the_manual_has_every_command_option_and_exit_code():
    manual = (ROOT / "docs" / "cli.md").read_text()
    for words, command in commands():
        assert f"`{' '.join(words)}" in manual
        options = [p.opts[0] for p in command.params if isinstance(p, click.Option)]
        assert [option for option in options if f"`{option}" not in manual] == []
    assert re.findall(r"^\| (\d+) \|", manual, re.MULTILINE) == [str(code) for code in Exit]


NASTY = "[bold]x[/red]\x1b]0;t\x07\x9b2J\r\n\u202e:smile:"
INERT = r"[bold]x[/red]\x1b]0;t\x07\x9b2J\r\n\u202e:smile:"


@pytest.fixture
def nasty(host):
    host.start(failing, NASTY, id=NASTY, account=NASTY).wait()
    host.start(writer, {NASTY: NASTY}).result()


def test_users_text_stays_text(cli, nasty):
    for words in [
        ("ls",),
        ("show", NASTY, "--history"),
        ("watch", NASTY),
        ("kv", "ls"),
        ("cancel", NASTY),
        ("ls", f"--{NASTY}"),
        ("gates", "take", NASTY, "--note", NASTY),
        ("gates", "ls"),
    ]:
        _, out, err = cli(*words)
        assert "[bold]x[/red]\\x1b]0;t\\x07" in out + err, words
        assert (out + err).replace("\n", "").replace("\t", "").isprintable(), words
    listed = cli("gates", "ls", "--json")
    assert listed.data["note"] == NASTY and listed.out.isascii() and listed.out[:-1].isprintable()


@pytest.mark.parametrize("words", [("watch", NASTY), ("kv", "get", NASTY)], ids=["watch", "kv"])
def test_users_text_stays_text_on_a_terminal(nasty, on_terminal, words):
    _, shown = on_terminal(*words)
    assert INERT[: INERT.index(r"\n")] in shown
    assert not {"\x07", "\x9b", "\u202e"} & set(shown)
    assert ("\x1b[31mfailed" in shown) == (words[0] == "watch")


def test_a_terminal_that_lacks_a_character_gets_its_escape(host, launch, monkeypatch):
    host.start(echo, id="注文")
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    assert "\\u6ce8\\u6587" in launch("ls").communicate()[0]


def test_a_closed_pipe_ends_quietly(host, launch):
    host.start(writer, {f"{n}": "x" * 100_000 for n in range(5)}).result()
    process = launch("kv", "ls", "--json")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)


def test_ctrl_c_ends_quietly_and_leaves_the_run_alone(host, launch):
    (run := host.start(orders, id="o")).wait()
    process = launch("watch", "o", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.wait(), run.status) == ("", 130, "waiting")


def test_start_up_loads_neither_rich_nor_the_engine(hosts):
    loaded = hosts.run("import sys, perdure._cli.main; print(*sys.modules)").split()
    assert not {"rich", "lmdb", "starlette", "perdure.actors.engine"} & set(loaded)


def test_ui_says_how_to_install_its_extra(cli, host, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert cli("ui").is_error(5, "pip install 'perdure[ui]'")


def test_a_url_says_how_to_install_its_extra(hosts):
    output = hosts.run("""
        import sys
        from perdure._cli.main import main

        sys.modules["psycopg"], sys.stderr = None, sys.stdout
        print(main(["--dir", "postgresql://app@127.0.0.1:1/shop", "ls"]))
    """)
    assert output.endswith("its extra 'postgres'\n5\n") and "unexpected" not in output
