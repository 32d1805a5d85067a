"""Tokenization and collation. Everything here runs on the CPU, holds no weights and can be pickled."""
