"""Local epochs for a cohort of users, on the fastest path that gives the right answer.

A node's `trainer` draws up one `schedule` of batches, and has one of the `paths` follow it.
"""
