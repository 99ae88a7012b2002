"""Federated training: participants that share no data, and the controls that the result must beat."""
