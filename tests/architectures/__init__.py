"""Every architecture of the installed Transformers, at a tiny size. Run this folder by itself."""
