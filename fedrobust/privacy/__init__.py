"""User-level differential privacy: its `accounting`, and a private `quantile` of losses."""
