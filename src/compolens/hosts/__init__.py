"""All that we know of the libraries that hold models: names, weights and activations."""
