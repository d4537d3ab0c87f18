"""`hotloop inspect`: one pass through a sigmoid network from a JSON file."""
