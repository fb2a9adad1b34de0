"""Rules that turn a cohort's losses into weights."""
