"""What the tower and the decoder share: precision, norms, rotation and attention."""
