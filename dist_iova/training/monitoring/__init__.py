"""Progress, timings and Weights & Biases."""
