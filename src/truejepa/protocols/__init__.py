"""Ways to fit the one LightningModule on episodes."""
