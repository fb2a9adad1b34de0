"""Fused GPU kernels, compiled by Triton for the shapes of the model at hand."""
