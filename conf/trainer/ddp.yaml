defaults: [default, _self_]

strategy: ddp
devices: 2
