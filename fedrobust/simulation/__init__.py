"""From a call of `simulate` or `sweep` to finished runs.

`api` checks the arguments and makes a `plan`. `launch` loads the data, has `prepare` check the
model, and gives the runs to the `scheduler`. Each `run` loops over `flower.server`'s round, and the
`tracker` keeps its checkpoints and its result.
"""
