"""The honest ways in which a twin may round."""
