"""Weight masks, their training, their overlap, and the structural test."""
