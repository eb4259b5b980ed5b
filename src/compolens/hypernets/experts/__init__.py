"""Which of a model's experts is which module: by their weights, or by their behaviour."""
