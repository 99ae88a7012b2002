"""Sweeps: each job in a fresh process and a directory of its own, locally or on Slurm."""
