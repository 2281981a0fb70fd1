"""Neural classifiers of age and sex, which are trained from scratch on spectral features."""
