"""Explaining units with logical formulas over concepts (Mu and Andreas, 2020)."""
