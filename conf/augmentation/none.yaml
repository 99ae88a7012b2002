gain: 0
tint: 0
shift: 0
roll: 0
zoom: 0
