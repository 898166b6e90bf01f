"""Vectors and ONNX models, for other programs to serve."""
