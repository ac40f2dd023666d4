"""Whether new inputs are like those that a band was calibrated on."""
