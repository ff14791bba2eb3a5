# Hopper and later GPUs are offered both whole and in parts.
mig:
  switchMode: true
