"""Weights that are no plain tensors in memory: quantized, offloaded or sharded ones."""
