"""From a call of `simulate` or `sweep` to finished runs."""
