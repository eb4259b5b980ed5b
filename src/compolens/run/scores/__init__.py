"""The ready-made metrics, losses and accuracies."""
