import asyncio

from django.db.backends.signals import connection_created
from django.dispatch import receiver

from perdure import activity, current, workflow
from tests.integrations.django.project.models import Note

OPENED = []  # in this process


@receiver(connection_created)
def remember(connection, **_):
    OPENED.append(connection)


def still_open():
    return sum(each.connection is not None for each in set(OPENED))


@activity
def write(text):
    before = still_open()
    Note.objects.create(text=text)
    return before


@activity
async def awrite(text):
    await Note.objects.acreate(text=text)


@workflow
def survey(count):
    """With a long journal the function has a thread of its own, apart from its activities'."""
    seen = [write(str(number)) for number in range(count)]
    current().sleep(0.01)
    return [*seen, write("last")]


@workflow
async def asurvey(count):
    await asyncio.gather(*(awrite(str(number)) for number in range(count)))
    for _ in range(2):
        await current().aio.sleep(0.01)
        await awrite("later")
