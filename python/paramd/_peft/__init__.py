"""What PEFT's models need beyond lazy weights. Nothing here imports PEFT."""
