import os
import sysconfig

import pytest


@pytest.fixture
def complete(cli, monkeypatch):
    """What is offered for the last word of a line, as the shell's script would ask for it."""

    def complete(line, shell="bash"):
        words = f"perdure {line}".split(" ")
        monkeypatch.setenv("_PERDURE_COMPLETE", f"{shell}_complete")
        monkeypatch.setenv("COMP_WORDS", " ".join(words))
        monkeypatch.setenv("COMP_CWORD", words[-1] if shell == "fish" else str(len(words) - 1))
        ended = cli()
        assert (ended.code, ended.err) == (0, "")
        return ended.out

    return complete


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_each_shell_gets_a_script_and_answers(cli, complete, monkeypatch, shell):
    monkeypatch.setenv("_PERDURE_COMPLETE", f"{shell}_source")
    assert f"_PERDURE_COMPLETE={shell}_complete" in cli().out
    assert "schedules" in complete("sch", shell)
    assert "--unfinished" in complete("ls --unf", shell)
    assert "waiting" in complete("ls --status w", shell)
    assert complete("ls --dir st", shell).startswith("dir")


def test_an_unknown_shell_is_told_which_are_known(cli, monkeypatch):
    monkeypatch.setenv("_PERDURE_COMPLETE", "tcsh_source")
    assert cli().is_error(2, "bash_source, zsh_source or fish_source")


def test_completing_neither_makes_nor_changes_a_store(complete, open_system, directory):
    def complete_all():
        for line in ("serve app:system ", "purge acme --yes ", "gates ", "compact ", "show "):
            complete(f"--dir {directory} {line}")
        return {
            path: (path.stat().st_mtime_ns, path.stat().st_size) for path in directory.glob("*")
        }

    complete_all()
    assert not directory.exists()
    open_system().close()
    before = {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in directory.glob("*")}
    assert complete_all() == before != {}


def test_bash_completes_a_command(hosts):
    script = """
        eval "$(_PERDURE_COMPLETE=bash_source perdure)"
        COMP_WORDS=(perdure re) COMP_CWORD=1
        $(complete -p perdure | grep -o '_perdure[a-z_]*') perdure
        echo "${COMPREPLY[@]}"
    """
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    shell = hosts.launch("bash", "-c", script, env=os.environ | {"PATH": path})
    assert shell.communicate()[0] == "refused resume retry retry-now\n"
