"""What is measured of a model, and summaries of it over users."""
