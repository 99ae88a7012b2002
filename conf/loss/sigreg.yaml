sigreg_loss_weight: 0.001
sigreg:
  _target_: truejepa.losses.sigreg.SIGReg
  directions: 64
