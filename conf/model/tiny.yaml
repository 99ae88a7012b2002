latent_dim: 128
depth: 4
num_heads: 4
patch_size: 16
num_frames: 1
tubelet: 1
# Channels of two convolutions that a camera's frames pass before they are cut into patches. 0 is none.
camera_stem: 0
# Keypoints for each camera, whose coordinates become latent channels. They need +loss=keypoints. 0 is none.
keypoints: 0
# Read touch relative to its reference, and cameras relative to their mean colour.
subtract_reference: false
white_balance: false
