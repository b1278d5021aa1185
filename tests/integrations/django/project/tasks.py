import asyncio
import logging
import os
import signal
import threading

from asgiref.sync import sync_to_async
from django.db import connection, transaction
from django.dispatch import receiver

from perdure import Retry, current
from tests.integrations.django.project import api, signals, workflows
from tests.integrations.django.project.models import Note
from tests.support import eventually


class Declined(Exception):
    """It does not survive pickling, so its class must be known in another way."""

    def __init__(self, *, why):
        super().__init__(why)


@receiver([api.signals.task_started, api.signals.task_finished])
def report(sender, task_result, **_):
    seen = sender.__name__, task_result.status, task_result.attempts, len(task_result.errors)
    signals().set(task_result.id, " ".join(map(str, seen)))


@api.task
def echo(*args, **kwargs):
    return args, kwargs


@api.task
async def aecho(*args, **kwargs):
    return args, kwargs


@api.task
def write(text):
    return Note.objects.create(text=text).pk


@api.task
def fail(how, why="no"):
    if how == "unserializable":
        return object()
    if how == "exit":
        raise SystemExit(3)
    if how == "group":
        raise ExceptionGroup("several", [Declined(why=why)])
    raise Declined(why=why) from KeyError(why)


@api.task
async def afail():
    raise Declined(why="no")


def third_time(context):
    if context.attempt < 3:
        raise Declined(why=f"attempt {context.attempt}")
    result = context.task_result
    return result.id, result.status, [each.exception_class_path for each in result.errors]


@api.task(takes_context=True, retry=Retry(delay=0))
def flaky(context):
    return third_time(context)


@api.task(takes_context=True, retry=Retry(delay=0))
async def aflaky(context):
    return third_time(context)


@api.task(timeout=0.2)
def hang():
    threading.Event().wait()


@api.task
def die_once():
    signals().set("began")
    if signals().count("began") == 1:
        os.kill(os.getpid(), signal.SIGKILL)


@api.task
def hold(name):
    signals().set("began", name)
    signals().wait("go")


@api.task
async def ahold():
    signals().set("began")
    while not signals().count("go"):
        await asyncio.sleep(0.05)


@api.task
def approve():
    workflows.write("asked")
    return current().wait("answer"), len(workflows.survey(1))


@api.task
def enqueue_another():
    return write.enqueue("from a task").id


@api.task
def log():
    logging.getLogger("shop").warning("from a task")


@api.task
def connections_left():
    """An async step does not wait for its connections to close."""
    eventually(lambda: workflows.still_open() == 0)
    return len(workflows.OPENED)


@api.task
async def awrite_beside_another():
    """It blocks the ORM's thread until another task has got as far."""
    await Note.objects.acreate(text="async")
    signals().set("met")
    await sync_to_async(signals().wait)("met", 2)


@api.task
def call_activities_while_reading():
    for note in Note.objects.filter(text="seed").iterator(chunk_size=1):
        workflows.write(f"copy of {note.pk}")


@api.task
def call_an_activity_in_a_transaction():
    with transaction.atomic():
        workflows.write("undone")
        transaction.set_rollback(True)


@api.task
def backend_pid():
    with connection.cursor() as cursor:
        return cursor.execute("SELECT pg_backend_pid()").fetchone()[0]
