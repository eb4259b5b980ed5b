"""The version, which a checkout that is not installed must know too."""

__version__ = "0.2.0"
