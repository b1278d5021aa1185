"""Remote workers as Ray actors. The host imports only `executor`, and never Ray itself."""
