_target_: truejepa.protocols.central.train_central
_partial_: true
