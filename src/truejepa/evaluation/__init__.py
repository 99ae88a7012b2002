"""Evaluators, controls and the verdict."""
