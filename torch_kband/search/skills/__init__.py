"""What earlier searches learnt, kept for later ones."""
