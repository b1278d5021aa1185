"""The real engine under a seeded schedule of calls and faults. See docs/verification.md."""
