"""The report, its figures and its tables, made from run folders alone."""
