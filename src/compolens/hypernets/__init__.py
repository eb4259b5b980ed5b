"""Modular learners, and probes of whether they recover the true modules."""
