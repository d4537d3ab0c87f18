"""Turns ops into the jobs that compute them."""
