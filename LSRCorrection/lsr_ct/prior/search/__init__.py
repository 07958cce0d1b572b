"""The search of the latent space, shared by every task."""
