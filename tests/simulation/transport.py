"""Callers, as coroutines on the public API, and a link that repeats a call until it is answered."""

from perdure import ActorCrashed, StorageError, SystemClosed
from perdure._client.transport import Transport
from tests.simulation.violation import Violation
from tests.simulation.workers import pause

NOT_KNOWN_TO_HAVE_HAPPENED = StorageError, ActorCrashed, SystemClosed


class Delivery:
    """One sending of a call. Its caller goes on at the very moment of the answer."""

    def __init__(self, link, caller, call):
        self._link, self.caller, self.call = link, caller, call

    def set_result(self, result):
        self._link.answered(self, self.caller.send, result)

    def set_exception(self, error):
        self._link.answered(self, self.caller.throw, error)


class PatientLink(Transport):
    def __init__(self, world):
        self._world = world
        self._sent = {}
        self._unsent = []
        self.loss_rate = 0.0

    @property
    def busy(self):
        return bool(self._sent or self._unsent)

    def monotonic(self):
        return self._world.clock.monotonic()

    def submit(self, call, reply):
        self._sent[reply] = None
        self._world.host.call(call, reply)

    async def perform_async(self, call):
        return await pause(call)

    def begin(self, caller):
        self._resume(caller, caller.send, None)

    def answered(self, delivery, resume, answer):
        del self._sent[delivery]  # a second answer would raise here
        self._world.note("answer", delivery.call, answer)
        if isinstance(answer, NOT_KNOWN_TO_HAVE_HAPPENED):
            self._unsent.append(delivery)
        elif self._world.chance.random() < self.loss_rate:
            self._world.note("reply lost")
            self._unsent.append(delivery)
        else:
            self._resume(delivery.caller, resume, answer)

    def host_died(self):
        self._unsent += self._sent
        self._sent.clear()

    def send_again(self):
        unsent, self._unsent = self._unsent, []
        for old in unsent:
            self._send(old.caller, old.call)

    def close(self, timeout=0):
        for delivery in (*self._sent, *self._unsent):
            delivery.caller.close()

    def _send(self, caller, call):
        self._world.note("call", call)
        self.submit(call, Delivery(self, caller, call))

    def _resume(self, caller, resume, answer):
        try:
            call = resume(answer)
        except StopIteration:
            return
        except Exception as error:  # the supervisor would take it for a failed read
            raise Violation("call", f"a caller met {error!r}") from error
        self._send(caller, call)
