"""Remove metal and truncation artifacts from CT by latent space reconstruction."""
