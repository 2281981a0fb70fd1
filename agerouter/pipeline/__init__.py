"""From audio to a transcript. `runner` calls the stages in order; `router` is the public API."""
