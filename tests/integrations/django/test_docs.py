"""docs/django.md, followed in a new project."""

import os
import re
import sys

import django

from tests.support import DEADLINE
from tests.test_docs import code_of


def test_the_examples_run(hosts, tmp_path):
    environment = {name: value for name, value in os.environ.items() if "DJANGO" not in name}

    def python(*words):
        return hosts.launch(sys.executable, *words, env=environment)

    def succeeds(*words):
        return python(*words).wait(2 * DEADLINE) == 0

    assert succeeds("-m", "django", "startproject", "mysite", ".")
    assert succeeds("manage.py", "startapp", "shop")
    scripts = []
    for example in code_of("docs/django.md"):
        if django.VERSION < (6, 0):
            example = example.replace("django.tasks", "django_tasks")
        if named := re.match(r"# (\S+\.py)\n", example):
            with (tmp_path / named[1]).open("a") as file:
                file.write(example)
        else:
            scripts.append(example)
    assert succeeds("manage.py", "migrate")
    server = python("manage.py", "perdure", "serve")
    assert server.stdout.readline() == "serving the project\n"
    assert len(scripts) == 2 and succeeds("manage.py", "shell", "--command", "\n".join(scripts))
    tests = python("manage.py", "test")
    assert "Found 1 test" in tests.communicate(timeout=2 * DEADLINE)[0] and tests.returncode == 0
    server.terminate()
    assert server.wait(DEADLINE) == 0
