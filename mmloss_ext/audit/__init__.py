"""Finds label errors by comparing the labels with a trained model's predictions."""
