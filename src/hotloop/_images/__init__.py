"""Images: read, encode, and train from a pretrained network or from scratch."""
