"""`python -m hf_debias`, which is the `hf-debias` command."""

from hf_debias.cli import main

main()
