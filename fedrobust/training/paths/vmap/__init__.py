"""Many users at once, for any model that `torch.vmap` can run."""
