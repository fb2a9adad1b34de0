"""The ways in which a node can train a cohort: `fused`, `compiled`, `vmap`, `lanes` or the `loop`.

To add one, subclass `base.TrainingPath` (or `batched.BatchedPath`, to step many users at once),
raise `UnsupportedError` for what it cannot train, and list it among the candidates in
`select.py`, which takes the first that agrees with the loop.
"""
