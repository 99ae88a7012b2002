width: 128
channels: 32
# True keeps the decoder's gradients from the predictor and encoder, for a pure JEPA.
detach: false
