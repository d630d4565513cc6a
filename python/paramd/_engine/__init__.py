"""What scripts get in place of DeepSpeed under paramd-run. offer.py lists it all."""
