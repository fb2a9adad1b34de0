"""The reference networks, and what the platform needs from any network."""
