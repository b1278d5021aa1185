"""Generated workflow functions under faults and deploys, checked against a plain interpreter."""
