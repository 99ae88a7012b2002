"""The world model, in plain PyTorch."""
