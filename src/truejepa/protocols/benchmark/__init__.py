"""The vision-action benchmark: studies that each train and evaluate a recipe over several seeds."""
