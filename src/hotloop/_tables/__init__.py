"""Tables, from a file to a trained ensemble: read, describe, split, encode, train."""
