"""Helpers that know nothing of federated learning: errors, files, seeds, specs, fingerprints."""
