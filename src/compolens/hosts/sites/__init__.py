"""The places in a model where activations are read and edited."""
