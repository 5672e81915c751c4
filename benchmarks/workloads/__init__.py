"""Training steps of whole models, written as their authors would. Another spelling of one must gain as much."""
