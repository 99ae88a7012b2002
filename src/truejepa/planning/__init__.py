"""Planners that know only a cost function, and closed-loop control in latent space."""
