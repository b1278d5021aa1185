"""Erasing an account: the state of a job, and the queue's actor."""
