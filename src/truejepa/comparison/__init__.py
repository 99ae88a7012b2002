"""Paired comparison of runs and recipes. Nothing here needs PyTorch."""
