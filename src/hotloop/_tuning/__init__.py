"""`hotloop tune`: times every way to launch one operation."""
