"""Chooses the settings that the user has left out; see docs/planning.md."""
