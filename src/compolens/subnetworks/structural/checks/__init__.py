"""Controls that withdraw a dissociation which has a simpler cause."""
