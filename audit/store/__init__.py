"""Run folders, history and journals."""
