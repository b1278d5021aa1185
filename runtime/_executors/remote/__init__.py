"""Running steps in workers that the host reaches only through a stream of bytes."""
