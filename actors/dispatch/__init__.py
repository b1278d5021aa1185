"""Getting a ready step to an executor, and its reports back to the actor that owns it."""
