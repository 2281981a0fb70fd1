"""The bundle: its schema, migration and storage, and attaching and exporting models."""
