"""Training of classifiers and adapters: datasets, the training loop, validation and recipes."""
