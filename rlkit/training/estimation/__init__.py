"""Judging a policy on logged episodes, with no simulator."""
