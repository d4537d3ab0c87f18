"""From pixels to a model's inputs."""
