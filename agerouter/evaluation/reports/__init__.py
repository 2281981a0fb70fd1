"""Renderings of results: Markdown, LaTeX, CSV, trn files, plots, HTML and a terminal summary."""
