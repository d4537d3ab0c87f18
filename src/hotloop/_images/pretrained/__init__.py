"""ResNets with timm's ImageNet weights."""
