# Of every image stream.
gain: 0.15
tint: 0.1
# Of cameras only.
shift: 0.04
roll: 3
zoom: 0.04
