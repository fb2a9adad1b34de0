"""Tables with a column of users and a target: text, workbooks, JSON, parquet and data frames.

`forms` reads the cells, `values` and `encoding` make numbers of them, and `reading` leads the way.
"""
