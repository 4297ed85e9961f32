"""Sampling the location and scale model whose errors are a mixture of normals."""
