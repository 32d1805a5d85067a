"""A saved model's files: their names, the manifest, and the migration of earlier releases' records."""
