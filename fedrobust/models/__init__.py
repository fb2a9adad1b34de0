"""The reference `networks`, and what the platform needs from any network.

`building` makes a module, `matching` checks it against loss and data, and `state` flattens it.
"""
