"""The features of a dictionary, such as a sparse autoencoder, as units."""
