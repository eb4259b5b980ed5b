"""Does a unit do what its formula says? Tests that change the input or the model."""
