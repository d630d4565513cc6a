"""Benchmarks of paramd beside its peers. `python -m bench --help` lists the options."""
