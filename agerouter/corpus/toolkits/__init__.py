"""The manifest layouts of speech toolkits and public corpora: one module for each."""
