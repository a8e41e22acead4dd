"""Pulls of whole models, slices and model directories."""
