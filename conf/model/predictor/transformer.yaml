kind: transformer
history: 3
depth: 2
# True reads one mean-pooled latent for each step, in place of all tokens.
pooled: false
