"""Rules that turn a cohort's losses into weights, and the server's sampling and step.

A rule is one file, such as `tilted.py`. `docs/architecture.md` lists the steps to add one.
"""
