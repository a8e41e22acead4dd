"""Serves model directories, and pulls them to disk."""
