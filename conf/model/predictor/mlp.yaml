kind: mlp
history: 1
depth: 2
expansion: 2
