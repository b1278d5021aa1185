"""Starting runs at the ticks of cron lines."""
