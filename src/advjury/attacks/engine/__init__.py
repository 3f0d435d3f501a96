"""What runs a search: batches, precision, steps and CUDA graphs."""
