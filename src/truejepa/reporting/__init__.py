"""Human-readable reports: the terminal summary, figures and HTML."""
