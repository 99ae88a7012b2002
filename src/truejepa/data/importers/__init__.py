"""Recordings to episodes."""
