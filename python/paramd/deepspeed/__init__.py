"""DeepSpeed's config files, read and applied without DeepSpeed. See docs/deepspeed-keys.md.

Its only public part is `python -m paramd.deepspeed check`.
"""
