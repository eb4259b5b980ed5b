"""Tables with a column for each factor: what they cover, and how to split them."""
