"""What the tower and the decoder share: attention, norms, rotation, precision and seams."""
