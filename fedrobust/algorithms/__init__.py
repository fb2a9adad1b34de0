"""What a user does in a round, and keeps until the next. One method a file; see `base`."""
