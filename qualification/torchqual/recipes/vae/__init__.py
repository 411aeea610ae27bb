"""The channels-last 3D VAE."""
