"""Users' examples: in memory, in files, and under well-known names."""
