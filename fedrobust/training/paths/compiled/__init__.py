"""The batched step in one fixed shape, compiled and captured, for long runs on a GPU."""
