"""The Hydra configuration, installed as `truejepa.conf`."""
