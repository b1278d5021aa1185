from tests.end_to_end.durable.conftest import clock, crashing_host

__all__ = ["clock", "crashing_host"]
