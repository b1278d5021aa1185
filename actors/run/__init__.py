"""One run: its pure state machines, and the actor around them."""
