defaults: [tiny, _self_]

latent_dim: 384
depth: 12
num_heads: 6
