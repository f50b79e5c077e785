"""How kzoo stores things: safe writes, the model folder and checkpoints."""
