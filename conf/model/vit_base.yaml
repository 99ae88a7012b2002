defaults: [tiny, _self_]

latent_dim: 768
depth: 12
num_heads: 12
