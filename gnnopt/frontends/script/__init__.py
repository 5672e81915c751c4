"""TorchScript, scripted or traced."""
