"""Speaker features, and the age, language and verification classifiers that read them."""
