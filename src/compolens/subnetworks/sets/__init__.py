"""What a subnetwork is made of, and what is said of it: masks, their overlap and their controls."""
