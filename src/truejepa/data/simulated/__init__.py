"""Sources that a URI names."""
