"""From a model to a program, with the guards under which it holds. Only this package knows DGL."""
