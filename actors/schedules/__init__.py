"""Cron schedules. A tick is a time that matches a schedule's cron line, and starts a run."""
