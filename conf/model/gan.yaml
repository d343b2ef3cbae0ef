# A generator and a discriminator, both MLPs. Use with task=gan.
_kind_: gan
latent: 8
hidden: [64, 64]
