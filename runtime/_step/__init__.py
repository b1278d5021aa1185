"""What runs around a step's function, in whichever process that is."""
