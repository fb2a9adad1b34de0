"""The ways in which a node can train a cohort. `select.py` picks one."""
