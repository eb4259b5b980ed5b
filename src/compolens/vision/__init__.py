"""HookedResNet, and all that we know of images, timm and torchvision."""
