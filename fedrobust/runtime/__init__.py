"""Where work runs: in this process or on Ray actors. The only importer of Ray.

`placement` decides which, and `start` yields `workers` that answer requests alike in both.
"""
