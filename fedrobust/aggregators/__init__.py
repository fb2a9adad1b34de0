"""Rules that turn a cohort's losses into weights, and the server's sampling and step.

To add a rule, subclass `base.Aggregator` in a new file (`tilted.py` is a short example), name it
in `registry.AGGREGATORS`, and export it in `fedrobust/__init__.pyi`.
"""
