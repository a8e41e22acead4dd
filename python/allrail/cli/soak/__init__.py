"""`allrail doctor --soak`."""
