"""What help shows of modules that need torch. A test checks that each equals its original."""

GUARANTEES = ("cell", "joint", "fraction", "average", "l2")
TAILS = ("symmetric", "split", "lower", "upper")
GAPS = ("whole", "observed")
FITS = ("lead", "profile", "std", "linear", "learned", "corrected")
SCORES = ("log",)
ACCURACY = 0.001
