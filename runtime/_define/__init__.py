"""What users define: workflows, policies and endings."""
