"""The server's round, the ClientApp and the Grid between them. The only importer of Flower.

`server` asks `participants`, which writes to the `nodes`; each `client` answers, by `protocol`.
"""
