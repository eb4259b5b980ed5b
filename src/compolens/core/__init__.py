"""What every instrument shares: batches, seeds, statistics, plots and the saved format."""
