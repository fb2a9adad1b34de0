"""Tables with a column of users and a target: CSV, TSV and parquet."""
