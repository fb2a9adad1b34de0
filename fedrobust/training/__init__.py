"""Local epochs for a cohort of users, on the fastest path that gives the right answer."""
