"""Fused CPU kernels, compiled by Numba for the shapes of the model at hand."""
