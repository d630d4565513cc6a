"""What paramd-run changes in other libraries. _run/bootstrap/sitecustomize.py applies it."""
