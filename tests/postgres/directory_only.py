"""The tests of public behaviour that make sense only for a directory. --on-postgres omits them."""

# By the reason, the starts of their ids.
DIRECTORY_ONLY = {
    "It has a store of format 1, which was always a directory": [
        "end_to_end/finding/test_migration.py",
        "end_to_end/finding/test_history.py::test_values_that_the_first_release_pickled",
        "end_to_end/dispatch/test_backlog.py::test_the_active_runs_of_a_store_of_the_first_format",
        "end_to_end/dispatch/test_metrics.py::test_a_store_of_the_first_format",
        "end_to_end/durable/test_schedule_controls.py::test_a_store_of_the_first_format",
        "runtime/ui/test_figures.py::test_pages_work_beside_a_host_of_the_first_release",
    ],
    "It damages or watches the files": [
        "end_to_end/growth/test_children.py::test_a_parent_of_many_can_be_cancelled_and_deleted",
        "end_to_end/purge/test_compaction.py::test_compaction_survives_a_kill",
        "runtime/cli/test_completion.py::test_completing_neither_makes_nor_changes_a_store",
        "runtime/cli/test_maintenance.py::test_verify_finds_a_broken_file",
        "runtime/cli/test_maintenance.py::test_verify_finds_a_changed_byte",
        "runtime/cli/test_maintenance.py::test_verify_never_passes_a_copy_that_did_not_arrive",
    ],
    "It is about paths": [
        "end_to_end/purge/test_compaction.py::test_a_backup_overwrites_nothing_and_stays_out",
        "runtime/cli/test_manners.py::test_no_command_but_serve_creates_a_mistyped_directory",
        "runtime/cli/test_manners.py::test_the_directory_is_named_anywhere",
    ],
    "PostgreSQL reuses room only after autovacuum, which the benchmark pg-retention waits for": [
        "end_to_end/purge/test_retention.py::test_under_steady_load_the_stores_size_levels_off",
    ],
}


def keep_those_for_postgres(config, items):
    """Tests that open no store would only repeat themselves."""
    listed = tuple(f"tests/{start}" for starts in DIRECTORY_ONLY.values() for start in starts)
    kept, dropped = [], []
    for item in items:
        has_store = "postgres" in item.nodeid or "directory" in item.fixturenames
        (kept if has_store and not item.nodeid.startswith(listed) else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
