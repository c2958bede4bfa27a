"""World models: an encoder from observations to latents, and a predictor of the next latent."""
