"""The "corrected" fit: a network that moves the centre of a band and sets its width."""
