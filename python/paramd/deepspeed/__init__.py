"""DeepSpeed's config files, read and applied without DeepSpeed. See docs/deepspeed-keys.md.

Its public face is `python -m paramd.deepspeed check`.
"""
