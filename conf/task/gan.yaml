# The non-saturating GAN loss, for a model with generator, discriminator and latent.
_kind_: gan
