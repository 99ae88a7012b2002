"""Entry points: the only layer that sees Hydra."""
