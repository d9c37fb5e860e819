"""Diagnosis to text, one module per format."""
