defaults: [tiny, _self_]

latent_dim: 192
depth: 12
num_heads: 3
