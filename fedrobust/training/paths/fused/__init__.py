"""Hand-written kernels for chains of convolutions and linear layers."""
