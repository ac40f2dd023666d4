"""What arrays say of themselves, and whether two of them say the same. No value is read here."""
