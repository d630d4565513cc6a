"""What paramd-run changes in other libraries. bootstrap/sitecustomize.py says when."""
