"""Tables with a column of users and a target: text, workbooks, JSON, parquet and data frames."""
