import signal
import time

import django
from django.conf import settings
from django.core.management import BaseCommand
from shop.models import Outbox
from shop.outbox import WORKFLOWS, relay
from shop.workflows import fresh_connections

from perdure import ActorSystem

SWEEP_EVERY = 0.5


class Command(BaseCommand):
    help = "Run the workflows' steps, and start the runs that a crash left in the outbox."
    stopping = False

    def handle(self, *args: object, **options: object) -> None:
        signal.signal(signal.SIGTERM, self.stop)
        with ActorSystem(
            settings.PERDURE_DIR,
            WORKFLOWS.values(),
            worker_init=django.setup,  # before a worker imports the models
            around_step=fresh_connections,
        ) as system:
            while not self.stopping:
                for row in Outbox.objects.all():
                    relay(system, row)
                time.sleep(SWEEP_EVERY)

    def stop(self, *_: object) -> None:
        self.stopping = True
